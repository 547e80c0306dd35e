"""Properties of every registered method."""

import json
from copy import deepcopy
from unittest.mock import patch

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch import nn
from transformers import TrainerCallback

from hf_cflat import ContinualConfig, ContinualLearner, InputError
from hf_cflat.methods import METHODS
from hf_cflat.models import Backbone
from scripts.benchmark.runs import disable_shared_computation
from tests import tiny

pytestmark = pytest.mark.parametrize("method", sorted(METHODS))

RELOAD_SCRIPT = """
import json, sys
import hf_cflat
assert "torch" not in sys.modules
from safetensors.torch import load_file, save_file
from transformers import AutoModelForImageClassification, pipeline
directories, root = json.loads(sys.argv[1])
logits, labels, inputs = {}, {}, load_file(f"{root}/in")
for name, directory in directories.items():
    labels[name] = pipeline("image-classification", directory)(f"{root}/image.png")[0]
    AutoModelForImageClassification.from_pretrained(directory).save_pretrained(f"{root}/{name}")
    logits[f"auto-{name}"] = AutoModelForImageClassification.from_pretrained(f"{root}/{name}")(**inputs).logits
    logits[name] = hf_cflat.ContinualLearner.from_pretrained(directory, use_cpu=True).model(**inputs).logits
save_file(logits, f"{root}/out")
print(json.dumps(labels))
"""
PIXEL_VALUES = torch.randn(6, 3, tiny.SIZE, tiny.SIZE, generator=torch.Generator().manual_seed(0))
COMPILED_CALL_COUNT = torch.zeros((), dtype=torch.int64)
LAYER_NORM_FORWARD = nn.LayerNorm.forward


class FrozenWeightChecker(TrainerCallback):
    """Checks after every task that no frozen weight has changed, nor a buffer of a module in eval mode."""

    def on_train_begin(self, args, state, control, model, **kwargs):
        eval_modules = [module for module in model.train().modules() if not module.training]
        tensors = [weight for weight in model.parameters() if not weight.requires_grad]
        tensors += [buffer for module in eval_modules for buffer in module.buffers(recurse=False)]
        self.snapshots = [(tensor, tensor.clone()) for tensor in tensors]

    def on_train_end(self, args, state, control, **kwargs):
        assert all(tensor.equal(snapshot) for tensor, snapshot in self.snapshots)


def list_trained_tasks(learner):
    return learner.history[: tiny.TRAINED_TASK_COUNTS.get(learner.args.method)]


def assert_turbo_acted(learner):
    for record in list_trained_tasks(learner):
        assert record.counts.anchors > 0 and record.counts.flatness_steps > 0


def train_until_interrupted(learner, dataset, task_index):
    """Interrupt a task after its third step or, if it does not train, before it ends."""
    method_class = METHODS[learner.args.method]
    original_end_task = method_class.end_task

    class InterruptInTask(TrainerCallback):
        def on_step_begin(self, args, state, control, **kwargs):
            if args.output_dir.endswith(f"task-{task_index}") and state.global_step == 3:
                raise KeyboardInterrupt

    def end_task(method, encode):
        if method.task.index == task_index:
            raise KeyboardInterrupt
        original_end_task(method, encode)

    learner.callbacks.append(InterruptInTask())
    with patch.object(method_class, "end_task", end_task), pytest.raises(KeyboardInterrupt):
        learner.train(dataset)
    learner.callbacks.pop()


def count_compiled_layer_norm(module, inputs):
    if torch.compiler.is_compiling():  # The increment becomes part of the graph, so only compiled code runs it.
        COMPILED_CALL_COUNT.add_(1)
    return LAYER_NORM_FORWARD(module, inputs)


@pytest.fixture(scope="module")
def trained_learners(checkpoints, color_dataset, tmp_path_factory):
    """Each method's learner after three tasks. The backbone family rotates through the methods."""
    root, learners = tmp_path_factory.mktemp("runs"), {}
    for index, method in enumerate(sorted(METHODS)):
        settings = tiny.SHORT_RUN_SETTINGS | tiny.get_small_method_options(method)
        settings |= {"method": method, "model_name_or_path": checkpoints[("vit", "timm_vit", "dinov2")[index % 3]]}
        learners[method] = ContinualLearner(ContinualConfig(str(root / method), **settings), [FrozenWeightChecker()])
        learners[method].train(color_dataset)
    return learners


@pytest.fixture(scope="module")
def reloaded_outputs(trained_learners, color_dataset, tmp_path_factory):
    """The logits and the pipelines' predictions from a new process."""
    root = tmp_path_factory.mktemp("reloaded")
    save_file({"pixel_values": PIXEL_VALUES}, root / "in")
    directories = {method: f"{learner.args.output_dir}/task-2" for method, learner in trained_learners.items()}
    color_dataset["test"][0]["picture"].save(root / "image.png")
    predictions = tiny.run_python(RELOAD_SCRIPT, json.dumps([directories, str(root)]))
    return {"logits": load_file(root / "out"), "predictions": predictions}


@pytest.fixture(scope="module")
def four_block_vit_path(tmp_path_factory):
    """The last block is never compiled, nor is the first below adapters, nor are the two with a prefix."""
    return tiny.save_checkpoint("vit", tmp_path_factory.mktemp("four-blocks"), num_hidden_layers=4)


def test_it_learns_three_uneven_tasks_under_its_own_defaults(scaled_init_vit_path, tmp_path, method):
    settings = {"model_name_or_path": scaled_init_vit_path, "use_cpu": True, "disable_tqdm": True}
    settings |= {"method": method, "num_tasks": 3} | tiny.get_small_method_options(method)
    learner = ContinualLearner(ContinualConfig(str(tmp_path), **settings), [FrozenWeightChecker()])
    results = learner.train(tiny.make_color_dataset(train=24, names=tiny.SEVEN_COLORS))
    assert [len(task["class_names"]) for task in results["tasks"]] == [3, 2, 2]
    assert min(results["accuracies"]) >= 90
    assert_turbo_acted(learner)


def test_a_saved_task_reloads_in_a_new_process_with_equal_logits(trained_learners, reloaded_outputs, method):
    expected = trained_learners[method].model.eval()(PIXEL_VALUES).logits
    torch.testing.assert_close(reloaded_outputs["logits"][method], expected, atol=1e-6, rtol=0)
    torch.testing.assert_close(reloaded_outputs["logits"][f"auto-{method}"], expected, atol=1e-4, rtol=1e-4)


def test_a_pipeline_gives_the_learners_prediction(trained_learners, reloaded_outputs, color_dataset, method):
    expected = trained_learners[method].predict(color_dataset["test"][0]["picture"])[0]
    expected = {key: expected[key] for key in ("label", "score")}
    assert reloaded_outputs["predictions"][method] == pytest.approx(expected, abs=1e-4)


def test_a_prediction_does_not_depend_on_the_rest_of_its_batch(trained_learners, method):
    model = trained_learners[method].model.eval()
    unbatched_logits = torch.cat([model(image[None]).logits for image in PIXEL_VALUES])
    torch.testing.assert_close(unbatched_logits, model(PIXEL_VALUES).logits, atol=1e-4, rtol=1e-4)


def test_frozen_encoders_stay_bit_equal_in_later_tasks(trained_learners, method):
    learner = trained_learners[method]
    earlier_model = ContinualLearner.from_pretrained(f"{learner.args.output_dir}/task-1", use_cpu=True).model
    earlier_model.requires_grad_(False)  # With torch 2.8, the choice of matmul kernel depends on it.
    expected = earlier_model.compute_frozen_features(PIXEL_VALUES, 0)
    assert len(expected) == earlier_model.num_frozen_encoders
    features = deepcopy(learner.model).eval().requires_grad_(False).compute_frozen_features(PIXEL_VALUES, 0)
    torch.testing.assert_close(features[: len(expected)], expected, atol=0, rtol=0)


def test_tasks_of_one_class_and_a_class_of_one_image(make_config, color_dataset, method):
    dataset = {"train": color_dataset["train"].select([0, 1, 2, 6]), "test": color_dataset["test"].select([0, 1, 2])}
    learner = ContinualLearner(make_config(method=method, num_train_epochs=1))
    if METHODS[method].needs_two_classes:
        with pytest.raises(InputError, match="task 1 has one"):
            learner.train(dataset)
        return
    learner.train(dataset)
    logits = learner.model.eval()(PIXEL_VALUES).logits
    assert learner.model.task_sizes == [1, 1, 1] and logits.shape == (6, 3) and logits.isfinite().all()


def test_an_interrupted_run_ends_bit_equal(trained_learners, make_config, color_dataset, method):
    reference = trained_learners[method]
    args = make_config(method=method, model_name_or_path=reference.args.model_name_or_path, save_steps=2)
    recorder = tiny.StartStepRecorder()
    learner = ContinualLearner(args, [recorder])
    for task_index in (0, 1):
        train_until_interrupted(learner, color_dataset, task_index)
    learner.train(color_dataset)

    # Tasks 0 and 1 each start once at step 0 and once at their checkpoint.
    assert recorder.steps == [0, 2, 0, 2, 0][: 2 * len(list_trained_tasks(learner))]
    assert_turbo_acted(learner)
    tiny.assert_same_weights(learner.model, reference.model)
    assert [record.scores for record in learner.history] == [record.scores for record in reference.history]


def test_the_optimizations_do_not_change_the_results(make_config, color_dataset, monkeypatch, method):
    settings = {"method": method, "optim": "sgd", "learning_rate": 0.05, "rule": "cflat", "max_steps": 2}
    optimized = ContinualLearner(make_config(**settings))
    optimized.train(color_dataset)

    monkeypatch.setattr(Backbone, "forward", lambda self, pixel_values: self.network(pixel_values).logits)
    with disable_shared_computation():
        reference = ContinualLearner(make_config(output_name="reference", **settings))
        reference.train(color_dataset)
    expected = reference.model(PIXEL_VALUES).logits
    torch.testing.assert_close(optimized.model(PIXEL_VALUES).logits, expected, atol=2e-3, rtol=2e-3)
    actual_scores, expected_scores = (
        [{name: dict(scores) | {"reliability": None} for name, scores in record.scores.items()} for record in history]
        for history in (optimized.history, reference.history)
    )
    assert actual_scores == expected_scores  # The reliability holds probabilities, which round differently.


def test_accumulation_recomputation_and_loss_scaling_change_nothing(make_config, color_dataset, monkeypatch, method):
    def train_and_count_normalized_images(learner):
        with patch.object(nn.LayerNorm, "forward", autospec=True, side_effect=LAYER_NORM_FORWARD) as forward:
            learner.train(color_dataset)
        return sum(len(call.args[1]) for call in forward.call_args_list)

    settings = {"method": method, "optim": "sgd", "learning_rate": 0.02, "max_grad_norm": 0.5}
    settings |= {"num_tasks": 2, "num_train_epochs": 1}
    accumulation = {"per_device_train_batch_size": 4, "gradient_accumulation_steps": 2}
    # L2P selects its prompts by a vote within each micro-batch, so its result depends on their size.
    reference = ContinualLearner(make_config(**settings, **(accumulation if method == "l2p" else {})))
    reference_count = train_and_count_normalized_images(reference)

    tiny.enable_cpu_grad_scaler(monkeypatch)
    learner = ContinualLearner(
        make_config(output_name="other", activation_checkpointing=True, **settings, **accumulation)
    )
    with patch.object(torch.amp.GradScaler, "scale", autospec=True, side_effect=torch.amp.GradScaler.scale) as scale:
        count = train_and_count_normalized_images(learner)

    if list_trained_tasks(learner):
        assert count > reference_count
        assert scale.call_count > sum(record.counts.passes for record in learner.history)
    assert_turbo_acted(learner)
    expected = reference.model(PIXEL_VALUES).logits
    torch.testing.assert_close(learner.model(PIXEL_VALUES).logits, expected, atol=1e-3, rtol=1e-3)


def test_compiling_changes_nothing(make_config, four_block_vit_path, color_dataset, monkeypatch, method):
    monkeypatch.setattr(nn.LayerNorm, "forward", count_compiled_layer_norm)
    COMPILED_CALL_COUNT.zero_()
    settings = {"method": method, "optim": "sgd", "learning_rate": 0.02, "num_tasks": 2, "max_steps": 2}
    settings["model_name_or_path"] = four_block_vit_path
    reference = ContinualLearner(make_config(**settings))
    reference.train(color_dataset)
    assert COMPILED_CALL_COUNT == 0

    compiled = ContinualLearner(make_config(output_name="compiled", torch_compile_backend="eager", **settings))
    compiled.train(color_dataset)
    assert compiled.history[0].counts.passes <= COMPILED_CALL_COUNT
    assert_turbo_acted(compiled)
    tiny.assert_same_weights(compiled.model, reference.model, 1e-5)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("setting", ["bf16", "fp16", "torch_compile"])
def test_it_learns_and_resumes_on_a_gpu(scaled_init_vit_path, tmp_path, method, setting):
    settings = {"model_name_or_path": scaled_init_vit_path, "method": method, "num_tasks": 2, "save_steps": 2}
    if method in ("dualprompt", "coda_prompt"):  # Their defaults need five blocks.
        settings |= tiny.get_small_method_options(method)
    recorder = tiny.StartStepRecorder()
    learner = ContinualLearner(ContinualConfig(str(tmp_path), **settings, **{setting: True}), [recorder])
    dataset = tiny.make_color_dataset(train=48)
    train_until_interrupted(learner, dataset, task_index=0)
    results = learner.train(dataset)

    assert next(learner.model.parameters()).is_cuda
    assert recorder.steps == [0, 2, 0][: 2 * len(list_trained_tasks(learner))]
    assert_turbo_acted(learner)
    assert results["last_accuracy"] >= 90
