import inspect
import math
from contextlib import contextmanager
from functools import partial

import pytest
import torch
import transformers as hf
from torch import nn
from torch.nn.functional import cross_entropy

from hf_cflat import CFlatTurboConfig, CFlatTurboTrainer, InputError
from hf_cflat.continual.task_trainer import TaskTrainer
from hf_cflat.optim import RULES, RuleConfig, UpdateRule
from tests import tiny

PRIVATE_OVERRIDES = {
    "_clip_grad_norm",
    "_get_grad_norm",
    "_get_output_dir",
    "_load_from_checkpoint",
    "_save_checkpoint",
    "_save_optimizer_and_scheduler",
}


def make_gpt2():
    torch.manual_seed(0)
    return hf.GPT2LMHeadModel(hf.GPT2Config(vocab_size=20, n_positions=8, n_embd=16, n_layer=1, n_head=2))


def make_sentences():
    """Return sentences with unequal numbers of labeled tokens."""
    tokens = torch.randint(20, (32, 8), generator=torch.Generator().manual_seed(0))
    return [
        {"input_ids": row, "labels": row.masked_fill(torch.arange(8) < index % 7, -100)}
        for index, row in enumerate(tokens)
    ]


@pytest.mark.oldest
def test_private_overrides_have_the_upstream_signatures():
    """An override of a renamed method would silently stop running."""
    overridden_names = set()
    for trainer_class in TaskTrainer.__mro__[: TaskTrainer.__mro__.index(hf.Trainer)]:
        for name, method in vars(trainer_class).items():
            is_private_method = inspect.isfunction(method) and name.startswith("_") and not name.startswith("__")
            if is_private_method and hasattr(hf.Trainer, name):
                overridden_names.add(name)
                expected = inspect.signature(getattr(hf.Trainer, name)).parameters
                assert list(inspect.signature(method).parameters) == list(expected), name
    assert overridden_names == PRIVATE_OVERRIDES


@pytest.mark.parametrize("family", tiny.FAMILIES)
@pytest.mark.parametrize("settings", [{}, {"optim": "adamw_torch_fused", "bf16": True, "max_grad_norm": 0}])
def test_rule_none_equals_upstream_trainer(run_trainer, family, settings):
    expected = run_trainer(tiny.make_network(family), upstream=True, logging_steps=1, **settings)
    actual = run_trainer(tiny.make_network(family), rule="none", logging_steps=1, **settings)
    tiny.assert_same_weights(actual.model, expected.model)
    for key in ("loss", "grad_norm", "total_flos"):
        expected_values = [log.get(key) for log in expected.state.log_history]
        assert [log.get(key) for log in actual.state.log_history] == expected_values


def test_rule_none_equals_upstream_trainer_on_text_with_dropout_and_accumulation(run_trainer):
    settings = {"gradient_accumulation_steps": 4, "per_device_train_batch_size": 2}
    expected = run_trainer(make_gpt2(), make_sentences(), upstream=True, **settings)
    actual = run_trainer(make_gpt2(), make_sentences(), rule="none", **settings)
    tiny.assert_same_weights(actual.model, expected.model, 1e-6)


def compute_scaled_loss(outputs, labels, num_items_in_batch):
    return cross_entropy(outputs.logits, labels, reduction="sum") / num_items_in_batch


@pytest.mark.parametrize(
    "settings", [{"label_smoothing_factor": 0.1}, {"trainer_options": {"compute_loss_func": compute_scaled_loss}}]
)
def test_rule_none_equals_upstream_trainer_with_custom_loss(run_trainer, settings):
    expected = run_trainer(tiny.make_network(), upstream=True, gradient_accumulation_steps=2, **settings)
    actual = run_trainer(tiny.make_network(), rule="none", gradient_accumulation_steps=2, **settings)
    tiny.assert_same_weights(actual.model, expected.model, 1e-6)


@pytest.mark.oldest
@pytest.mark.parametrize(("is_scaled", "expected_count"), [(False, 8), (True, 16)])
def test_loss_is_scaled_for_ga_selects_the_item_count(make_trainer, is_scaled, expected_count):
    counts = set()

    def compute_loss(outputs, labels, num_items_in_batch):
        counts.add(int(num_items_in_batch))
        return compute_scaled_loss(outputs, labels, num_items_in_batch)

    options = {"compute_loss_func": compute_loss}
    trainer = make_trainer(tiny.make_network(), trainer_options=options, gradient_accumulation_steps=2)
    if is_scaled:
        trainer.loss_is_scaled_for_ga = True
    trainer.train()
    assert counts == {expected_count}


def run_backward(model, batch):
    loss = model(**batch).loss
    loss.backward()
    return loss


@pytest.mark.parametrize("rule_name", RULES)
def test_trainer_equals_plain_loop_for_any_micro_batch_size(run_trainer, rule_name):
    examples = tiny.make_examples(38)  # The last step is short, and so is its last micro-batch.
    expected = tiny.make_network()
    optimizer = torch.optim.SGD(expected.parameters(), 0.05, momentum=0.5)
    config = RuleConfig(rule=rule_name, plain_steps=0, max_passes=4)
    rule = UpdateRule(expected, config, total_steps=3, seed=42, optimizer=optimizer)
    for start in range(0, len(examples), 16):
        rule.backward(partial(run_backward, expected, hf.default_data_collator(examples[start : start + 16])))
        nn.utils.clip_grad_norm_(expected.parameters(), 1.0)
        optimizer.step()
    for batch_size in (16, 4):
        trainer = run_trainer(
            tiny.make_network(),
            examples,
            rule=rule_name,
            optim_args="momentum=0.5",
            train_sampling_strategy="sequential",
            lr_scheduler_type="constant",
            per_device_train_batch_size=batch_size,
            gradient_accumulation_steps=16 // batch_size,
        )
        tiny.assert_same_weights(trainer.model, expected, 2e-6)
        assert trainer.rule.counts == rule.counts
    assert rule_name != "turbo" or rule.counts.anchors


def test_resnet_step_does_not_grow_with_accumulation(run_trainer):
    settings = {"max_steps": 1, "max_grad_norm": 0, "train_sampling_strategy": "sequential"}
    examples = tiny.make_examples(8) * 4
    single, accumulated = (
        run_trainer(tiny.make_network("resnet"), examples, gradient_accumulation_steps=count, **settings).model
        for count in (1, 4)
    )
    torch.testing.assert_close(list(single.parameters()), list(accumulated.parameters()), atol=1e-4, rtol=0)


@pytest.mark.oldest
def test_plain_training_arguments_select_turbo_and_log_its_rates(tmp_path):
    logs = []

    class LogRecorder(hf.TrainerCallback):
        def on_log(self, args, state, control, **kwargs):
            logs.append(dict(kwargs["logs"]))

    args = hf.TrainingArguments(str(tmp_path), use_cpu=True, disable_tqdm=True, num_train_epochs=1, logging_steps=1)
    trainer = CFlatTurboTrainer(tiny.make_network(), args, train_dataset=tiny.make_examples(), callbacks=[LogRecorder])
    metrics = trainer.train().metrics
    *step_logs, summary = logs
    assert [log["passes_per_step"] for log in step_logs] == [1, 1, 4, 1]
    assert (step_logs[2]["trigger_rate"], step_logs[2]["anchor_share"]) == (1, 1)
    assert all(log["anchor_share"] + log["shortcut_share"] + log["plain_share"] == 1 for log in logs)
    assert summary["passes_per_step"] == metrics["passes_per_step"] == 7 / 4


def test_each_trainer_applies_its_own_precision_and_passes_see_the_perturbation(run_trainer):
    model, outputs = tiny.make_network(), []
    model.classifier.register_forward_hook(lambda module, inputs, output: outputs.append(output))
    for bf16 in (True, False, True):
        outputs.clear()
        run_trainer(model, bf16=bf16, max_steps=1)
        assert [output.dtype for output in outputs] == [torch.bfloat16 if bf16 else torch.float32] * 4
        assert not outputs[0].equal(outputs[1])
        assert model.classifier.weight.dtype == torch.float32


@pytest.mark.parametrize("optim", ["sgd", "adamw_torch_fused"])
@pytest.mark.parametrize("overflow_pass", range(4))
def test_overflow_under_loss_scaling_skips_the_step(run_trainer, monkeypatch, overflow_pass, optim):
    settings = {"rule": "turbo", "trigger_threshold": -9, "reuse_interval": 2, "optim": optim, "learning_rate": 1e-3}
    settings |= {"lr_scheduler_type": "constant", "max_grad_norm": 0.1}
    tiny.enable_cpu_grad_scaler(monkeypatch)
    # The second step is a shortcut, with two passes. The third is an anchor, which replaces expired directions.
    for finite_step_count in (1, 2) if overflow_pass < 2 else (2,):
        expected = run_trainer(tiny.make_network("resnet"), max_steps=finite_step_count, **settings)
        model = tiny.make_network("resnet")
        factors = iter([1.0] * (expected.rule.counts.passes + overflow_pass) + [math.inf])
        model.classifier[1].weight.register_hook(lambda gradient, factors=factors: gradient * next(factors))
        trainer = run_trainer(model, max_steps=finite_step_count + 1, **settings)
        tiny.assert_same_weights(model, expected.model)
        assert trainer.accelerator.scaler.get_scale() == 512
        assert trainer.lr_scheduler.last_epoch == finite_step_count
        state, expected_state = trainer.rule.state_dict(), expected.rule.state_dict()
        unexpired_names = [name for name in expected_state if finite_step_count == 1 or not name.startswith("g_v")]
        assert all(state[name].equal(expected_state[name]) for name in unexpired_names)


ACCUMULATION_SETTINGS = {"max_grad_norm": 0.5, "gradient_accumulation_steps": 2, "num_train_epochs": 2}
compiled_calls = []


def compile_graph(graph, example_inputs):
    """A backend that counts the calls of its graphs. At module level, so that all rules share one compilation."""
    compiled_graph = torch._dynamo.lookup_backend("aot_eager")(graph, example_inputs)

    def run_graph(*inputs):
        compiled_calls.append(1)
        return compiled_graph(*inputs)

    return run_graph


@pytest.mark.parametrize("rule", RULES)
def test_loss_scaling_recomputation_and_compilation_change_no_weight(run_trainer, monkeypatch, rule):
    run_trainer = partial(run_trainer, optim_args="momentum=0.5")
    expected = run_trainer(tiny.make_network(), rule=rule, **ACCUMULATION_SETTINGS)
    forward_count = 2 * expected.rule.counts.passes
    tiny.enable_cpu_grad_scaler(monkeypatch)

    model, block_calls = tiny.make_network(), []
    model.vit.layers[0].layernorm_before.register_forward_pre_hook(lambda *_: block_calls.append(1))
    trainer = run_trainer(model, rule=rule, activation_checkpointing=True, **ACCUMULATION_SETTINGS)
    assert len(block_calls) == 2 * forward_count
    assert trainer.accelerator.scaler.get_scale() == 1024
    tiny.assert_same_weights(model, expected.model, 1e-5)

    compiled_calls.clear()
    compile_model = torch.compile
    monkeypatch.setattr(torch, "compile", lambda model, **_: compile_model(model, backend=compile_graph))
    trainer = run_trainer(tiny.make_network(), rule=rule, torch_compile_backend="aot_eager", **ACCUMULATION_SETTINGS)
    assert len(compiled_calls) >= forward_count
    tiny.assert_same_weights(trainer.model, expected.model, 1e-5)


def test_no_sync_never_nests(make_trainer, monkeypatch):
    depths = [0]

    @contextmanager
    def record_no_sync(model):
        depths.append(depths[-1] + 1)
        yield
        depths.append(depths[-1] - 1)

    trainer = make_trainer(tiny.make_network(), rule="cflat", gradient_accumulation_steps=4)
    monkeypatch.setattr(trainer.accelerator, "no_sync", record_no_sync)
    trainer.train()
    assert depths == [0, *[1, 0] * (3 + 4 * 3)]


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ({"deepspeed": "zero.json"}, "DeepSpeed"),
        ({"optim": "lomo"}, "LOMO"),
        ({"parallelism_config": "tensor parallel"}, "parallelism_config"),
        ({"enable_jit_checkpoint": True}, "enable_jit_checkpoint"),
    ],
)
def test_unsupported_settings_are_rejected(tmp_path, setting, message):
    with pytest.raises(InputError, match=message):
        CFlatTurboConfig(str(tmp_path / "out"), **setting)
    args = hf.TrainingArguments(str(tmp_path / "out"))
    vars(args).update(setting)
    with pytest.raises(InputError, match=message):
        CFlatTurboTrainer(tiny.make_network(), args)
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_precision_trainable_weights_are_rejected(make_trainer, dtype):
    with pytest.raises(InputError, match=r"dtype=torch\.float32"):
        make_trainer(tiny.make_network().to(dtype))
