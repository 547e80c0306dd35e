"""The learner on a simulated device, in bf16 as on a GPU. No operation may mix its tensors with those of the host."""

import pytest
import torch

from hf_cflat import ContinualLearner
from hf_cflat.methods import METHODS, damped_lda, editing
from tests import tiny
from tests.simulated_device import DEVICE, DeviceMismatchError, simulate_device

SETTINGS = {"use_cpu": True, "disable_tqdm": True, "bf16": True}


def assert_predicts_on_device(learner, dataset):
    (prediction,) = learner.predict(dataset["test"][0]["picture"])
    assert 0 < prediction["score"] <= 1
    assert {tensor.device for tensor in learner.model.state_dict().values()} == {DEVICE}


@pytest.fixture(autouse=True)
def second_device():
    with simulate_device():
        yield


@pytest.mark.parametrize("method", sorted(METHODS))
def test_method_learns_reloads_and_edits(make_config, color_dataset, tmp_path, method):
    learner = ContinualLearner(make_config(method=method, num_tasks=1, max_steps=1, bf16=True))
    learner.train(tiny.filter_by_labels(color_dataset, [0, 1]))
    learner = ContinualLearner.from_pretrained(tmp_path / "run/task-0", **SETTINGS)
    known_labels = [1] if METHODS[method].takes_known_classes else []
    learner.learn(tiny.filter_by_labels(color_dataset, [*known_labels, 2, 3]), output_dir=tmp_path / "run")
    assert method == "simplecil" or learner.history[0].counts.anchors == 1
    if method in editing._EDITORS:
        merge = {"both": learner.model.class_names[1:3]} if method in editing._MERGING_METHODS else None
        learner.edit(tmp_path / "run", remove=["red"], merge=merge)
    assert_predicts_on_device(learner, color_dataset)


@pytest.mark.parametrize("has_reference", [False, True])
def test_classifier_is_extended_checked_and_edited(checkpoints, color_dataset, tmp_path, has_reference):
    learner = ContinualLearner.from_pretrained(checkpoints["vit"], **SETTINGS)
    reference = tiny.filter_by_labels(tiny.make_color_dataset(train=20), [4, 5]) if has_reference else None
    settings = {"output_dir": tmp_path, "reference_dataset": reference}
    old_data = tiny.filter_by_labels(color_dataset, [0, 1])
    learner.learn(old_data, **settings)
    learner.learn(tiny.filter_by_labels(color_dataset, [2, 3]), regression_dataset=old_data, **settings)
    learner.edit(tmp_path, remove=["LABEL_0"], merge={"both": ["red", "green"]})
    assert_predicts_on_device(learner, color_dataset)


@pytest.mark.parametrize(("family", "lora_rank"), [("resnet", None), ("dinov2", 2)])
def test_default_method_resumes_inside_a_task(make_config, color_dataset, monkeypatch, family, lora_rank):
    monkeypatch.setattr(damped_lda, "is_improvement", lambda *margins: True)
    args = make_config(
        family, method="damped_lda", num_tasks=2, max_steps=2, save_steps=1, lora_rank=lora_rank, bf16=True
    )
    with pytest.raises(KeyboardInterrupt):
        ContinualLearner(args, [tiny.InterruptCallback(3)]).train(color_dataset)
    learner = ContinualLearner(args, [recorder := tiny.StartStepRecorder()])
    learner.train(color_dataset)
    assert recorder.steps == [1]
    assert_predicts_on_device(learner, color_dataset)


@pytest.mark.parametrize(
    "operation",
    [
        lambda on_device, on_host: on_device + on_host,
        lambda on_device, on_host: on_host[on_device.long()],
        lambda on_device, on_host: on_device[1:].numpy(),
        lambda on_device, on_host: torch.stack([on_device.sum(), on_host.sum()]),
        lambda on_device, on_host: torch.nn.Linear(3, 1).to(DEVICE)(on_host),
        lambda on_device, on_host: on_device.normal_(generator=torch.Generator()),
    ],
)
def test_simulation_rejects_mixed_devices(operation):
    with pytest.raises(DeviceMismatchError):
        operation(torch.ones(3, device=DEVICE), torch.ones(3))
