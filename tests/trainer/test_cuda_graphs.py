import logging
import random
from functools import partial

import pytest
import torch
from transformers import TrainerCallback

from hf_cflat import ContinualLearner
from hf_cflat.methods import METHODS
from hf_cflat.trainer.cuda_graphs import PassGraphs
from hf_cflat.vit import is_close
from tests import tiny
from tests.models.architectures import CHECKPOINTS, save_checkpoint
from tests.models.test_architectures import load_with_classes

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
# Every step triggers, so rounding cannot change a gate's decision.
SETTINGS = {"use_cpu": False, "trigger_threshold": -99, "reuse_interval": 3, "max_steps": 24, "optim": "sgd"}
EAGER = {"cuda_graphs": False}


@pytest.fixture(autouse=True)
def select_deterministic_convolutions(monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "deterministic", True)


@pytest.fixture
def replays(monkeypatch):
    replayed, replay = [], torch.cuda.CUDAGraph.replay
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda graph: replayed.append(1) or replay(graph))
    return replayed


@pytest.mark.parametrize(
    ("family", "changes", "settings"),
    [
        ("vit", {"hidden_dropout_prob": 0.1}, {"bf16": True}),
        ("vit", {}, {"fp16": True, "gradient_accumulation_steps": 2}),
        ("resnet", {}, {"per_device_train_batch_size": 12}),
        ("timm_vit", {}, {"bf16": True}),
    ],
    ids=str,
)
def test_the_trainers_graphs_equal_eager_passes_on_a_gpu(run_trainer, family, changes, settings):
    eager, captured = (
        run_trainer(tiny.make_network(family, **changes), **SETTINGS | settings | overrides)
        for overrides in (EAGER, {})
    )
    assert eager.graphs is None and captured.graphs.replay_count >= captured.rule.counts.passes - 4
    assert captured.rule.counts == eager.rule.counts and captured.rule.counts.shortcuts > 0
    tiny.assert_same_weights(captured.model, eager.model, 1e-5)


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        *(("vit", {"method": method}) for method in sorted(METHODS.keys() - {"simplecil"})),
        ("vit", {"method": "damped_lda", "lora_rank": 2}),
        ("dinov2", {"method": "damped_lda"}),
        ("timm_resnet", {"method": "icarl"}),
    ],
    ids=str,
)
def test_the_learners_graphs_equal_eager_passes_and_resume_on_a_gpu(
    make_config, color_dataset, replays, family, settings
):
    settings = SETTINGS | settings | {"num_tasks": 2, "bf16": True, "per_device_train_batch_size": 10, "save_steps": 2}
    eager = ContinualLearner(make_config(family, "eager", **settings | EAGER))
    eager.train(color_dataset)
    assert not replays
    with pytest.raises(KeyboardInterrupt):
        ContinualLearner(make_config(family, **settings), [tiny.InterruptCallback(3)]).train(color_dataset)
    resumed = ContinualLearner(make_config(family, **settings))
    resumed.train(color_dataset)
    counts = [record.counts for record in resumed.history]
    assert counts == [record.counts for record in eager.history] and counts[0].shortcuts > 0
    warmup_count = 3 * 2 * 2  # Three starts, two batch sizes, two passes.
    assert len(replays) >= sum(count.passes for count in counts) - warmup_count
    tiny.assert_same_weights(resumed.model, eager.model, 1e-5)


def test_a_hook_that_is_added_during_training_runs_on_a_gpu(run_trainer):
    calls = []

    class HookAdder(TrainerCallback):
        def on_step_begin(self, args, state, control, model, **kwargs):
            if state.global_step == 20:
                model.classifier.register_forward_hook(lambda *_: calls.append(1))

    trainer = run_trainer(
        tiny.make_network(), trainer_options={"callbacks": [HookAdder()]}, **SETTINGS | {"rule": "sam"}
    )
    assert len(calls) == 2 * 4 and trainer.graphs.replay_count == 2 * 20 - 2


@pytest.mark.parametrize("changes_dropout", [False, True])
def test_replays_continue_after_an_evaluation_and_stop_at_a_changed_dropout_rate_on_a_gpu(run_trainer, changes_dropout):
    class DropoutScheduler(TrainerCallback):
        def on_step_begin(self, args, state, control, model, **kwargs):
            if state.global_step == 20 and changes_dropout:
                model.vit.embeddings.dropout.p = 0.5

    options = {"callbacks": [DropoutScheduler()], "eval_dataset": tiny.make_examples()}
    settings = SETTINGS | {"rule": "sam", "eval_strategy": "steps", "eval_steps": 5, "save_strategy": "steps"}
    eager, captured = (
        run_trainer(tiny.make_network(), trainer_options=options, save_steps=5, **settings | overrides)
        for overrides in (EAGER, {})
    )
    assert captured.graphs.replay_count == 2 * (20 if changes_dropout else 24) - 2
    tiny.assert_same_weights(captured.model, eager.model, 1e-5)


@pytest.mark.parametrize("name", CHECKPOINTS)
def test_every_architecture_has_its_eager_gradient_on_a_gpu(tmp_path, caplog, name):
    save_checkpoint(name, tmp_path)
    model = load_with_classes(tmp_path).cuda().train()
    graphs, size = PassGraphs(model), model.preprocessing.size

    def run_pass(pixel_values):
        loss = model(pixel_values).logits.sin().sum()
        loss.backward()
        return loss.detach()

    def compute_gradient(run, seed):
        torch.manual_seed(seed)
        model.zero_grad()
        run(torch.randn(4, 3, size, size, device="cuda"))
        return torch.cat([weight.grad.flatten() for weight in model.parameters() if weight.grad is not None])

    with caplog.at_level(logging.INFO, "hf_cflat"):
        for seed in range(4):
            actual = compute_gradient(partial(graphs.run, run_pass), seed)
            assert is_close(actual, compute_gradient(run_pass, seed))
    may_run_eagerly = name not in ("vit", "dinov2", "resnet", "timm_wrapper")
    assert graphs.replay_count == 2 or (may_run_eagerly and "cuda_graphs has no effect" in caplog.text)


def fail_in_a_capture(loss):
    if torch.cuda.is_current_stream_capturing():
        raise torch.OutOfMemoryError("out of memory")


@pytest.mark.parametrize(
    ("side_effect", "reason"),
    [
        (lambda loss: loss.item(), "synchronizes"),
        (lambda loss: loss.new_tensor([1.0]), "synchronizes"),
        (lambda loss: torch.rand(()), "random numbers"),
        (lambda loss: random.random(), "random numbers"),
        (fail_in_a_capture, "out of memory"),
    ],
)
def test_a_pass_that_a_graph_cannot_repeat_runs_eagerly_on_a_gpu(caplog, side_effect, reason):
    model = torch.nn.Linear(1, 1, bias=False, device="cuda")
    graphs = PassGraphs(model)

    def run_pass(inputs):
        loss = model(inputs).sum()
        side_effect(loss)
        loss.backward()
        return loss.detach()

    with caplog.at_level(logging.INFO, "hf_cflat"):
        for value in range(4):
            model.zero_grad()
            graphs.run(run_pass, torch.full((1,), float(value), device="cuda"))
            assert model.weight.grad.item() == value
    assert graphs.replay_count == 0 and reason in caplog.text
    assert torch.rand(2, device="cuda").isfinite().all()


def test_a_compiled_block_is_captured_and_equals_eager_passes_on_a_gpu(make_config, color_dataset, replays):
    settings = {"method": "finetune", "per_device_train_batch_size": 10, "tf32": False}
    eager = ContinualLearner(make_config(output_name="eager", **SETTINGS | EAGER | settings))
    eager.train(color_dataset)
    torch.compiler.reset()
    counters = torch._dynamo.utils.counters
    counters.clear()
    compiled = ContinualLearner(make_config(torch_compile=True, **SETTINGS | settings))
    compiled.train(color_dataset)
    assert counters["stats"]["unique_graphs"] == 1 and not counters["graph_break"]
    assert len(replays) >= sum(record.counts.passes - 2 for record in compiled.history) > 3 * 24
    tiny.assert_same_weights(compiled.model, eager.model, 1e-4)
