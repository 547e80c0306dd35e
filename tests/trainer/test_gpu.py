import math

import pytest
import torch
import transformers as hf
from torch.nn.utils import parameters_to_vector

from tests import tiny

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}
DEVICE = "cuda"
# Every step triggers, so rounding cannot change a gate's decision.
ALWAYS_TRIGGER = {"use_cpu": DEVICE == "cpu", "trigger_threshold": -99, "reuse_interval": 3}


def flatten_weights(model):
    return parameters_to_vector(model.parameters()).detach().cpu()


@pytest.mark.parametrize("precision", DTYPES)
@pytest.mark.parametrize("family", ["vit", "dinov2", "timm_vit"])
def test_turbo_trains_with_its_defaults_on_a_gpu(run_trainer, family, precision):
    trainer = run_trainer(
        tiny.make_network(family),
        use_cpu=DEVICE == "cpu",
        num_train_epochs=50,
        optim="adamw_torch_fused",
        learning_rate=3e-3,
        logging_steps=4,
        plain_steps=2,
        max_passes=1.25,
        **{precision: True},
    )
    losses = [log["loss"] for log in trainer.state.log_history[:-1]]
    assert losses[-1] < losses[0] / 2
    counts = trainer.rule.counts
    assert counts.anchors > 0 and counts.flatness_steps > 0 and counts.passes > counts.steps
    directions = [tensor for name, tensor in trainer.rule.state_dict().items() if name.startswith("g_vf.")]
    assert any(tensor.any() for tensor in directions)
    assert all(tensor.device.type == DEVICE and tensor.isfinite().all() for tensor in directions)


@pytest.mark.parametrize("precision", DTYPES)
def test_passes_run_in_reduced_precision_and_see_the_perturbation_on_a_gpu(run_trainer, precision):
    model, logits = tiny.make_network(), []
    model.classifier.register_forward_hook(lambda module, inputs, output: logits.append(output.detach()))
    trainer = run_trainer(model, rule="sam", rho=0.5, num_train_epochs=3, use_cpu=DEVICE == "cpu", **{precision: True})
    assert trainer.rule.counts.passes == 2 * trainer.rule.counts.steps > 0
    assert {tensor.dtype for tensor in logits} == {DTYPES[precision]}
    assert not logits[-2].equal(logits[-1])


@pytest.mark.parametrize("precision", [{}, {"bf16": True}, {"fp16": True}], ids=["fp32", "bf16", "fp16"])
def test_turbo_resumes_on_a_gpu(make_trainer, run_trainer, tmp_path, precision):
    settings = {"num_train_epochs": 5, "save_strategy": "steps", "save_steps": 10, **ALWAYS_TRIGGER, **precision}
    initial_weights = flatten_weights(tiny.make_network())
    expected = run_trainer(tiny.make_network(hidden_dropout_prob=0.1), **settings)
    recorder = tiny.StartStepRecorder()
    model = tiny.make_network(seed=1, hidden_dropout_prob=0.1)
    resumed = make_trainer(model, trainer_options={"callbacks": [recorder]}, **settings)
    resumed.train(str(tmp_path / "out/checkpoint-10"))
    assert recorder.steps == [10]
    assert resumed.rule.counts == expected.rule.counts
    assert resumed.rule.counts.anchors > 0 and resumed.rule.counts.shortcuts > 0
    # Relative to the distance trained, since CUDA's kernels are not deterministic.
    expected_weights = flatten_weights(expected.model)
    assert (flatten_weights(model) - expected_weights).norm() < 0.01 * (expected_weights - initial_weights).norm()


@pytest.mark.parametrize("optim", ["sgd", "adamw_torch_fused"])
def test_fp16_overflow_in_a_perturbed_pass_skips_the_step_on_a_gpu(make_trainer, optim):
    overflow_step = 12  # The scaler's initial scale may overflow in the first steps.
    snapshots = {}

    class OverflowInjector(hf.TrainerCallback):
        def on_step_begin(self, args, state, control, model, **kwargs):
            if state.global_step + 1 == overflow_step:
                self.factors = iter([1.0, math.inf])
                self.hook = model.classifier.weight.register_hook(lambda gradient: gradient * next(self.factors))

        def on_step_end(self, args, state, control, model, lr_scheduler, **kwargs):
            if state.global_step == overflow_step:
                self.hook.remove()
                assert next(self.factors, None) is None
            snapshots[state.global_step] = {
                "weights": flatten_weights(model),
                "scale": trainer.accelerator.scaler.get_scale(),
                "progress": (lr_scheduler.last_epoch, trainer.rule.counts),
            }

    settings = {"fp16": True, "optim": optim, "learning_rate": 1e-3, "num_train_epochs": 4, **ALWAYS_TRIGGER}
    trainer = make_trainer(tiny.make_network(), trainer_options={"callbacks": [OverflowInjector()]}, **settings)
    trainer.train()
    before, skipped, last = snapshots[overflow_step - 1], snapshots[overflow_step], snapshots[16]
    assert skipped["weights"].equal(before["weights"]) and skipped["progress"] == before["progress"]
    assert skipped["scale"] == before["scale"] / 2
    assert last["weights"].isfinite().all() and not last["weights"].equal(before["weights"])
    assert trainer.rule.counts.anchors > 0
