"""The rules in a plain PyTorch loop."""

import copy
import math
from functools import partial

import pytest
import torch
from infty.optim import C_Flat
from torch import nn
from torch.nn.functional import cross_entropy

from hf_cflat import InputError
from hf_cflat.optim import RULES, NonFiniteGradient, RuleConfig, UpdateRule
from hf_cflat.optim.vectors import VectorSpace
from tests import tiny

EVERY_RULE = [*((rule, 0) for rule in RULES), ("turbo", 0.02)]


def make_config(**settings):
    return RuleConfig(**tiny.PUBLISHED_SETTINGS | settings)


def make_rule(model, config=None, **options):
    return UpdateRule(model, config or make_config(), **options)


def make_mlp(*middle):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(6, 16), *middle, nn.Tanh(), nn.Linear(16, 3))


def make_batches(count, shape=(6,)):
    generator = torch.Generator().manual_seed(1)
    return [
        (torch.randn(8, *shape, generator=generator), torch.randint(3, (8,), generator=generator)) for _ in range(count)
    ]


def backward(model, batch, scale=1.0):
    output = model(batch[0])
    loss = cross_entropy(getattr(output, "logits", output), batch[1]) * scale
    loss.backward()
    return loss


def train(model, rule, data, learning_rate=0.1, scale=1.0):
    optimizer = torch.optim.SGD(model.parameters(), learning_rate)
    history = []
    for batch in data:
        rule.backward(partial(backward, model, batch, scale))
        optimizer.step()
        history.append(rule.counts)
    return history


@pytest.mark.parametrize(("rule", "strategy"), [("cflat", "basic"), ("cflat_plus", "plus")])
@pytest.mark.parametrize(
    "base", [partial(torch.optim.SGD, lr=0.02, momentum=0.9), partial(torch.optim.AdamW, eps=1e-6)]
)
def test_cflat_equals_the_authors_package(rule, strategy, base):
    ours, theirs, start = (tiny.make_network().double() for _ in range(3))
    update, optimizer = make_rule(ours, make_config(rule=rule)), base(ours.parameters())
    peer = C_Flat(
        theirs.parameters(), base(theirs.parameters()), theirs, {"rho": 0.05, "lamb": 0.2, "strategy": strategy}
    )
    peer.grad_norm_rho = 0.05  # Or it moves to the proxy by a radius of 1.
    for step, batch in enumerate(make_batches(20, (3, tiny.SIZE, tiny.SIZE))):
        scale = 1 + step % 4  # So that cflat_plus meets both cases.
        update.backward(partial(backward, ours, batch, scale))
        optimizer.step()
        peer.set_closure(lambda x=batch[0], y=batch[1], s=scale: (None, [s * cross_entropy(theirs(x).logits, y)]))
        peer.step()
    tiny.assert_same_weights(ours, theirs, 1e-7)
    assert (ours.classifier.weight - start.classifier.weight).abs().max() > 1e-3
    assert update.counts.anchors == 20 if rule == "cflat" else 0 < update.counts.anchors < 20


@pytest.mark.parametrize("scale", [256, 1 / 256])
def test_turbo_decides_the_same_at_any_scale_of_the_loss(scale):
    plain, scaled = make_mlp(), make_mlp()
    expected = train(plain, make_rule(plain), make_batches(80))
    assert train(scaled, make_rule(scaled), make_batches(80), 0.1 / scale, scale) == expected
    assert expected[-1].anchors > 2 and expected[-1].shortcuts > 0
    tiny.assert_same_weights(plain, scaled)


@pytest.mark.parametrize(("rule", "lean"), EVERY_RULE)
def test_a_grad_scaler_leaves_the_state_unscaled(rule, lean):
    plain, scaled = (make_rule(make_mlp(), make_config(rule=rule, lean=lean), total_steps=30) for _ in range(2))
    for batch in make_batches(10):
        plain.backward(partial(backward, plain.model, batch))
        scaled.backward(partial(backward, scaled.model, batch, 1024), grad_scale=1024)
        torch.testing.assert_close(scaled.model[0].weight.grad, 1024 * plain.model[0].weight.grad)
    torch.testing.assert_close(scaled.state_dict(), plain.state_dict())


@pytest.mark.parametrize(("rule", "lean"), EVERY_RULE)
def test_a_saved_state_continues_exactly(rule, lean):
    def build(model):
        return make_rule(model, make_config(rule=rule, lean=lean, trigger_threshold=0), total_steps=30)

    data, model = make_batches(30), make_mlp()
    train(model, first := build(model), data[:12])
    restored = copy.deepcopy(model)
    (second := build(restored)).load_state_dict(first.state_dict())
    assert train(model, first, data[12:]) == train(restored, second, data[12:])
    tiny.assert_same_weights(model, restored)


def test_a_state_of_another_model_or_rule_is_rejected():
    model = make_mlp()
    train(model, rule := make_rule(model), make_batches(1))
    for other in (make_rule(make_mlp(nn.LayerNorm(16))), make_rule(make_mlp(), make_config(rule="sam"))):
        with pytest.raises(InputError, match="does not fit"):
            other.load_state_dict(rule.state_dict())


def test_all_passes_share_a_dropout_mask_and_the_generator_advances_once():
    model, (batch,), masks = make_mlp(nn.Dropout()), make_batches(1), []
    model[1].register_forward_hook(lambda module, inputs, output: masks.append(output == 0))
    draws = []
    for rule in ("none", "cflat"):
        torch.manual_seed(5)
        make_rule(model, make_config(rule=rule)).backward(partial(backward, model, batch))
        draws.append(torch.rand(()))
    assert len(masks) == 5 and masks[0].any()
    assert all(mask.equal(masks[0]) for mask in masks)
    assert draws[0] == draws[1]


def test_batch_norm_statistics_move_in_the_first_pass_only():
    plain, flat, (batch,) = make_mlp(nn.BatchNorm1d(16)), make_mlp(nn.BatchNorm1d(16)), make_batches(1)
    backward(plain, batch)
    make_rule(flat).backward(partial(backward, flat, batch))
    tiny.assert_same_weights(plain, flat)


def test_frozen_and_unreached_weights_get_no_gradient():
    model = make_mlp()
    model.unused = nn.Parameter(torch.ones(2))
    model[0].bias.requires_grad_(False)
    train(model, rule := make_rule(model), make_batches(1))
    assert model.unused.grad is None and model[0].bias.grad is None and model[0].weight.grad is not None
    assert "g_vs.0.weight" in rule.state_dict() and "g_vs.0.bias" not in rule.state_dict()


def test_weights_unfrozen_later_join_the_rule():
    model, reference, (batch,) = make_mlp(), make_mlp(), make_batches(1)
    model[0].requires_grad_(False)
    rule = make_rule(model, make_config(rule="looksam"))
    rule.backward(partial(backward, model, batch))
    model[0].requires_grad_(True)
    rule.backward(partial(backward, model, batch))
    make_rule(reference, make_config(rule="sam")).backward(partial(backward, reference, batch))
    torch.testing.assert_close([w.grad for w in model.parameters()], [w.grad for w in reference.parameters()])


@pytest.mark.parametrize("bad_pass", range(4))
def test_a_non_finite_pass_rolls_back_the_step(bad_pass):
    failing, reference = (make_rule(make_mlp()) for _ in range(2))
    data = make_batches(20)
    scales = iter([1.0] * bad_pass + [math.inf])
    with pytest.raises(NonFiniteGradient, match=f"pass {bad_pass + 1}"):
        failing.backward(lambda: backward(failing.model, data[-1], next(scales)))
    torch.testing.assert_close(failing.state_dict(), reference.state_dict())
    assert train(failing.model, failing, data) == train(reference.model, reference, data)
    tiny.assert_same_weights(failing.model, reference.model)


def test_a_non_finite_pass_restores_the_weights_and_keeps_the_offset_for_the_next_step():
    failing, reference = (make_rule(make_mlp(), make_config(lean=1), total_steps=8) for _ in range(2))
    data = make_batches(8)
    for rule in (failing, reference):
        train(rule.model, rule, data[:2])
    with pytest.raises(NonFiniteGradient):
        failing.backward(partial(backward, failing.model, data[0], math.inf))
    assert train(failing.model, failing, data[2:]) == train(reference.model, reference, data[2:])
    tiny.assert_same_weights(failing.model, reference.model)


def test_the_state_holds_the_lean_only_until_the_last_step():
    rule = make_rule(make_mlp(), make_config(lean=1), total_steps=4)
    train(rule.model, rule, make_batches(3))
    assert "lean.0.weight" in rule.state_dict()
    with pytest.raises(InputError, match="does not fit"):
        make_rule(make_mlp()).load_state_dict(rule.state_dict())
    train(rule.model, rule, make_batches(1))
    assert rule.state_dict().keys() == make_rule(make_mlp()).state_dict().keys()
    assert len(rule.space.buffers) == 2


def test_a_task_that_began_without_a_lean_continues_with_one():
    model = make_mlp()
    train(model, gated := make_rule(model), make_batches(3))
    (with_lean := make_rule(model, make_config(lean=1), total_steps=8)).load_state_dict(gated.state_dict())
    assert train(model, with_lean, make_batches(5))[-1].passes == gated.counts.passes + 5


def test_buffers_are_allocated_once_and_hold_four_copies_at_most():
    model = make_mlp()
    train(model, rule := make_rule(model), make_batches(1))
    addresses = {name: vector[0].data_ptr() for name, vector in rule.space.buffers.items()}
    train(model, rule, make_batches(40))
    assert {name: vector[0].data_ptr() for name, vector in rule.space.buffers.items()} == addresses
    assert len(addresses) == 4


def test_a_step_that_does_not_trigger_costs_one_norm():
    def record_operations(step):
        model.zero_grad()
        with torch.profiler.profile() as profile:
            step()
        return [event.name for event in profile.events() if event.cpu_parent is None]

    model, (batch,) = make_mlp(), make_batches(1)
    train(model, rule := make_rule(model), [batch])
    closure = partial(backward, model, batch, 0.5)
    extra = set(record_operations(lambda: rule.backward(closure))) - set(record_operations(closure))
    assert rule.counts.passes == 4 + 1
    assert {name for name in extra if "foreach" in name or "copy" in name or "clone" in name} == {"aten::_foreach_norm"}


def test_misuse_is_rejected():
    model, (batch,) = make_mlp(), make_batches(1)
    with torch.autocast("cpu"), pytest.raises(InputError, match="autocast"):
        make_rule(model).backward(partial(backward, model, batch))
    with pytest.raises(InputError, match=r"loss\.backward"):
        make_rule(model).backward(lambda: model(batch[0]).sum())
    with pytest.raises(InputError, match=r"0\.weight is torch\.bfloat16"):
        make_rule(make_mlp().bfloat16())
    with pytest.raises(InputError, match="total_steps"):
        make_rule(model, make_config(lean=1))
    with pytest.raises(InputError, match="no trainable"):
        make_rule(make_mlp().requires_grad_(False))


@pytest.mark.parametrize(
    "setting",
    [
        {"rule": "tubro"},
        {"rho": 0},
        {"rho": math.nan},
        {"rho": "0.1"},
        {"ema_decay": 1},
        {"reuse_interval": 2.5},
        {"plain_steps": 0.1},
        {"min_steps": -1},
        {"lean": -1},
        {"max_passes": None},
    ],
)
def test_bad_settings_are_rejected_by_name(setting):
    with pytest.raises(InputError, match=f"^{next(iter(setting))}="):
        RuleConfig(**setting)


def test_a_forward_that_overflows_leaves_batch_norm_as_it_was():
    model = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.BatchNorm1d(2))
    before = {name: tensor.clone() for name, tensor in model.state_dict().items()}

    def closure(inputs, offset):
        (loss := model(inputs).square().mean() + offset).backward()
        return loss

    for inputs, offset in [(torch.full((3, 2), math.inf), 0), (torch.eye(2), math.inf)]:
        with pytest.raises(NonFiniteGradient):
            make_rule(model).backward(partial(closure, inputs, offset))
        torch.testing.assert_close(model.state_dict(), before, atol=0, rtol=0)


@pytest.mark.oldest
def test_dot_product_takes_empty_shards_and_changes_no_input():
    shapes = [(0, 1, 16), (3, 2), (), *[(2,)] * 7]
    left, right = ([torch.full(shape, value) for shape in shapes] for value in (2.0, 3.0))
    assert VectorSpace(left, None).dot(left, right) == 6 * (6 + 1 + 14)
    assert all((tensor == 2).all() for tensor in left)


def test_msam_skips_weights_without_a_moment_and_restores_the_others_after_a_non_finite_pass():
    model, (batch,), offsets = make_mlp(), make_batches(1), []
    model.unused = nn.Parameter(torch.ones(2))
    optimizer = torch.optim.AdamW(model.parameters())
    rule = make_rule(model, make_config(rule="msam"), optimizer=optimizer)
    rule.backward(partial(backward, model, batch))
    optimizer.step()
    origin = nn.utils.parameters_to_vector(model.parameters())
    model.register_forward_pre_hook(lambda *_: offsets.append(nn.utils.parameters_to_vector(model.parameters())))
    with pytest.raises(NonFiniteGradient):
        rule.backward(partial(backward, model, batch, math.inf))
    assert offsets[0][:2].tolist() == [1, 1] and (offsets[0] - origin).norm().item() == pytest.approx(0.05)
    assert nn.utils.parameters_to_vector(model.parameters()).equal(origin) and model.unused not in optimizer.state


def test_msam_rejects_an_optimizer_without_a_first_moment():
    model, (batch,) = make_mlp(), make_batches(1)
    for optimizer_class in (torch.optim.SGD, torch.optim.Adagrad, torch.optim.RMSprop):
        with pytest.raises(InputError, match=f"this {optimizer_class.__name__} keeps none"):
            make_rule(model, make_config(rule="msam"), optimizer=optimizer_class(model.parameters()))
    optimizer = torch.optim.SGD(model.parameters(), momentum=0.9)
    optimizer.state[model[0].weight]["quantized_moment"] = torch.zeros(1)
    with pytest.raises(InputError, match="keeps none"):
        make_rule(model, make_config(rule="msam"), optimizer=optimizer).backward(partial(backward, model, batch))
