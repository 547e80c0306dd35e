import math
import multiprocessing
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from transformers import TrainerCallback

from hf_cflat import ContinualLearner, InputError
from hf_cflat.methods.icarl import ICaRL
from tests import tiny

ONE_TASK = {"num_tasks": 1, "num_train_epochs": 1}


@pytest.mark.parametrize("settings", [{}, {"schedule_by_epoch": True}, {"warmup_steps": 5, "lr_milestones": [3]}])
def test_task_of_one_step_trains_its_head(make_config, color_dataset, settings):
    learner = ContinualLearner(make_config(per_device_train_batch_size=72, **ONE_TASK, **settings))
    learner.train(color_dataset)
    assert learner.history[0].counts.steps == 1
    assert learner.model.head.weight.abs().sum(1).all()


def test_label_smoothing_bounds_the_loss_by_the_entropy_of_its_targets(
    make_config, color_dataset, scaled_init_vit_path
):
    losses = []

    class LossRecorder(TrainerCallback):
        def on_log(self, args, state, control, logs, **kwargs):
            losses.append(logs.get("loss", math.inf))

    config = make_config(
        model_name_or_path=scaled_init_vit_path, label_smoothing_factor=0.6, num_tasks=1, max_steps=40, logging_steps=1
    )
    ContinualLearner(config, [LossRecorder()]).train(color_dataset)
    entropy = -(0.5 * math.log(0.5) + 5 * 0.1 * math.log(0.1))  # Of six classes.
    assert entropy <= min(losses) < entropy + 0.1


def test_epoch_has_no_short_last_step(make_config, color_dataset, monkeypatch):
    batch_sizes, prepare_batch = [], ICaRL.prepare_batch

    def record_batch_size(method, batch):
        batch_sizes.append(len(batch["labels"]))
        return prepare_batch(method, batch)

    monkeypatch.setattr(ICaRL, "prepare_batch", record_batch_size)
    ContinualLearner(make_config(per_device_train_batch_size=35, **ONE_TASK)).train(color_dataset)
    assert batch_sizes == [24, 24, 24]  # Not 35, 35 and 2.


@pytest.mark.parametrize("start_method", ["fork", "spawn", pytest.param("forkserver", marks=pytest.mark.oldest)])
def test_workers_change_no_weight_and_never_import_the_main_script(
    make_config, color_dataset, monkeypatch, start_method
):
    settings = {"method": "ease", "num_tasks": 1, "per_device_train_batch_size": 12}  # It has dropout.
    expected = ContinualLearner(make_config(output_name="expected", dataloader_num_workers=0, **settings))
    expected.train(color_dataset)

    started_methods, start_process = set(), multiprocessing.process.BaseProcess.start

    def record_start(process):
        started_methods.add(process._start_method)
        start_process(process)

    monkeypatch.setattr(multiprocessing, "get_start_method", lambda allow_none=False: start_method)
    monkeypatch.setattr(multiprocessing.process.BaseProcess, "start", record_start)
    config = make_config(dataloader_num_workers=2, save_steps=2, **settings)
    with pytest.raises(KeyboardInterrupt):
        ContinualLearner(config, [tiny.InterruptCallback(3)]).train(color_dataset)
    recorder = tiny.StartStepRecorder()
    resumed = ContinualLearner(config, [recorder])
    resumed.train(color_dataset)
    assert recorder.steps == [2]
    assert started_methods == {"fork"} & {start_method}
    tiny.assert_same_weights(resumed.model, expected.model)


@pytest.mark.parametrize("event", ["on_train_begin", "on_train_end"])
@pytest.mark.parametrize("start_method", ["fork", "spawn"])
def test_image_deleted_during_a_run_raises_one_line(make_config, tmp_path, event, start_method):
    dataset_directory = tiny.write_class_directories(tmp_path / "images", ["red", "green"])

    def delete_images(*args, **kwargs):
        for path in Path(dataset_directory, "red").iterdir():
            path.unlink()

    callback = TrainerCallback()
    setattr(callback, event, delete_images)
    config = make_config(dataloader_num_workers=1, dataloader_multiprocessing_context=start_method, **ONE_TASK)
    with pytest.raises(InputError, match=r"red/\d+\.png") as error:
        ContinualLearner(config, [callback]).train(dataset_directory)
    assert "\n" not in str(error.value)


@pytest.mark.parametrize("is_coupled", [False, True])
def test_coupled_weight_decay_is_normalized_by_adam(make_config, color_dataset, tmp_path, is_coupled):
    """The old classes' rows have no gradient, so only the decay moves them: by the learning rate if it is coupled."""
    settings = {"method": "finetune", "num_tasks": 2, "max_steps": 1, "learning_rate": 0.01, "weight_decay": 0.5}
    ContinualLearner(make_config(coupled_weight_decay=is_coupled, head_init="uniform", **settings)).train(color_dataset)
    before, after = (load_file(tmp_path / f"run/task-{index}/model.safetensors") for index in (0, 1))
    rows = before["classifier.weight"]
    expected = rows - 0.01 * (rows.sign() if is_coupled else 0.5 * rows)
    torch.testing.assert_close(after["classifier.weight"][:3], expected)


def test_coupled_weight_decay_rejects_other_optimizers(make_config):
    with pytest.raises(InputError, match="coupled_weight_decay does not apply to optim='adafactor'"):
        make_config(coupled_weight_decay=True, optim="adafactor")
