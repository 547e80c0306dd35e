"""On L(θ) = θᵀAθ / 2 the gradient is Aθ, so every rule's direction can be written down."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from numpy.linalg import norm
from torch import nn

from hf_cflat.optim import RULES, RuleConfig, UpdateRule
from tests.tiny import PUBLISHED_SETTINGS

RHO, LAMBDA, BETA = 0.05, 0.2, 0.8
DEFAULT_SETTINGS = {name: getattr(RuleConfig(), name) for name in PUBLISHED_SETTINGS}


class Quadratic(nn.Module):
    """Five weights in two tensors, since norms must span all of them."""

    def __init__(self, rule, seed=0, rule_options=None, make_optimizer=None, **settings):
        super().__init__()
        random = np.random.default_rng(seed)
        root = random.normal(size=(5, 5))
        self.A = root @ root.T + np.eye(5)
        self.theta = random.normal(size=5)
        self.parts = nn.ParameterList(torch.zeros(size, dtype=torch.float64) for size in (2, 3))
        self.optimizer = make_optimizer and make_optimizer(self.parts)
        config = RuleConfig(rule=rule, **PUBLISHED_SETTINGS | settings)
        self.rule = UpdateRule(self, config, optimizer=self.optimizer, **rule_options or {})

    def closure(self):
        self.passes += 1
        theta = torch.cat(list(self.parts))
        loss = theta @ torch.from_numpy(self.A) @ theta / 2
        loss.backward()
        return loss

    def compute_direction(self, theta, offset=0):
        nn.utils.vector_to_parameters(torch.tensor(theta), self.parameters())
        self.passes = 0
        loss = self.rule.backward(self.closure)
        assert loss.item() == pytest.approx((theta + offset) @ self.A @ (theta + offset) / 2)
        assert np.array_equal(torch.cat(list(self.parts)).detach(), theta)
        direction = torch.cat([part.grad for part in self.parts]).numpy()
        assert self.rule.direction_norm == pytest.approx(norm(direction))
        return direction

    def compute_exact_gradients(self, theta):
        """g, g_s, g_0 and g_f."""
        g = self.A @ theta
        g_0 = g + RHO * self.A @ unit(self.A @ g)
        return g, g + RHO * self.A @ unit(g), g_0, RHO * self.A @ unit(g_0)

    def assert_direction(self, theta, expected, passes, offset=0):
        np.testing.assert_allclose(self.compute_direction(theta, offset), expected, rtol=1e-8, atol=1e-10)
        assert self.passes == passes


def unit(v):
    return v / norm(v)


def orthogonal(v, u):
    return v - (v @ u) / (u @ u) * u


@pytest.mark.parametrize("rule", RULES)
@given(seed=st.integers(0, 10_000))
def test_first_step(rule, seed):
    problem = Quadratic(rule, seed, sam_probability=1.0)
    theta = 5 * unit(problem.theta)
    g, g_s, _, g_f = problem.compute_exact_gradients(theta)
    if rule in ("none", "msam"):  # There is no momentum yet.
        problem.assert_direction(theta, g, 1)
    elif rule.endswith("sam"):
        problem.assert_direction(theta, g_s, 2)
    else:
        problem.assert_direction(theta, (g if rule == "gam" else g_s) + LAMBDA * g_f, 4)


@pytest.mark.parametrize(
    ("make_optimizer", "decay"),
    [
        pytest.param(lambda parts: torch.optim.SGD(parts, 0.1, momentum=0.7), 0.7, id="sgd"),
        pytest.param(lambda parts: torch.optim.AdamW([{"params": p} for p in parts], betas=(0.6, 0.9)), 0.6, id="adam"),
        pytest.param(None, 0.8, id="moving average"),
    ],
)
def test_msam_perturbs_against_the_first_moment(make_optimizer, decay):
    problem = Quadratic("msam", make_optimizer=make_optimizer, rho=0.3, ema_decay=0.8)
    moment, offset = 0, 0
    for theta in np.random.default_rng(1).normal(size=(6, 5)):
        direction = problem.A @ (theta + offset)
        problem.assert_direction(theta, direction, 1, offset)
        if problem.optimizer:
            problem.optimizer.step()
        moment = decay * moment + direction
        offset = -0.3 * unit(moment)
    assert problem.rule.counts.shortcuts == 5


def test_looksam_reuses_its_anchor_until_it_is_k_steps_old():
    problem = Quadratic("looksam", reuse_interval=3, reuse_scale=BETA, rule_options={"task_index": 5})
    for step, theta in enumerate(np.random.default_rng(1).normal(size=(7, 5))):
        g, g_s, _, _ = problem.compute_exact_gradients(theta)
        if step % 3 == 0:
            g_vs = orthogonal(g_s, g)
            problem.assert_direction(theta, g_s, 2)
        else:
            problem.assert_direction(theta, g + BETA * norm(g) * unit(g_vs), 1)


def test_turbo_takes_anchors_shortcuts_and_plain_steps():
    problem = Quadratic("turbo", reuse_interval=3)
    g, g_s, g_0, g_f = problem.compute_exact_gradients(problem.theta)
    g_vs, g_vf = orthogonal(g_s, g), orthogonal(g_f, g_0)
    problem.assert_direction(problem.theta, g_s + LAMBDA * g_f, 4)

    problem.assert_direction(problem.theta / 2, g / 2, 1)

    theta = 10 * problem.theta[::-1]
    g = problem.A @ theta
    g_s = g + BETA * norm(g) * unit(g_vs)
    g_0 = problem.A @ (theta + RHO * unit(g_vs))
    problem.assert_direction(theta, g_s + LAMBDA * (g_0 + BETA * norm(g_0) * unit(g_vf)), 2)

    # The plain step has aged the caches too.
    _, g_s, _, g_f = problem.compute_exact_gradients(10 * theta)
    problem.assert_direction(10 * theta, g_s + LAMBDA * g_f, 4)
    assert problem.rule.counts.rates() == {
        "passes_per_step": 11 / 4,
        "trigger_rate": 3 / 4,
        "flatness_rate": 3 / 4,
        "anchor_share": 2 / 4,
        "shortcut_share": 1 / 4,
        "plain_share": 1 / 4,
    }


@given(st.integers(12, 60), st.floats(1.25, 2), st.booleans())
def test_turbo_uses_max_passes_without_exceeding_it(steps, max_passes, knows_length):
    options = {"total_steps": steps if knows_length else None}
    problem = Quadratic("turbo", max_passes=max_passes, rule_options=options)
    for step in range(steps):
        problem.compute_direction(
            2**step * problem.theta
        )  # A norm that keeps rising would trigger the gate on every step.
    assert max_passes * steps - 3 < problem.rule.counts.passes <= max_passes * steps + 1e-9


def signs(v):
    bound = 0.01 * np.sqrt(np.mean(v**2))
    return unit(np.clip(v, -bound, bound))


@given(seed=st.integers(0, 10_000), lean=st.floats(0.01, 10))
def test_lean_perturbs_along_the_signs_of_its_previous_direction(seed, lean):
    problem = Quadratic("turbo", seed, {"total_steps": 6}, lean=lean)
    fraction, u = 0.1, np.zeros(5)
    for step, theta in enumerate(np.random.default_rng(seed).normal(size=(9, 5))):
        offset = max(1 - step / 6, 0) * fraction * 2 * lean * RHO * u
        direction = problem.A @ (theta + offset)
        problem.assert_direction(theta, direction, 1, offset)
        fraction = np.clip(fraction * np.exp(1 - max(u @ signs(direction) / 0.2, norm(direction) / 40)), 1e-3, 1)
        u = signs(direction)


@pytest.mark.parametrize(
    ("gradients", "radius"),
    [
        pytest.param([10, -10] * 3, 0.25, id="gradients that disagree"),
        pytest.param([10] * 6, 0.25e-3, id="gradients that agree"),
        pytest.param([200, -200] * 3, 0.25e-3, id="large gradients"),
        pytest.param([10] * 300 + [-10, 10] * 5, 0.25, id="recovery from the minimum"),
        pytest.param([0] + [10, -10] * 6, 0.25, id="recovery from a zero gradient"),
    ],
)
def test_lean_radius_grows_only_while_gradients_are_small_and_uncorrelated(gradients, radius):
    problem = Quadratic("turbo", rule_options={"total_steps": 1000}, lean=2.5)
    problem.passes = 0
    for length in gradients:
        theta = np.linalg.solve(problem.A, length * unit(problem.theta))
        nn.utils.vector_to_parameters(torch.tensor(theta), problem.parameters())
        problem.rule.backward(problem.closure)
    assert problem.rule.space.norm(problem.rule.space.buffers["lean"]) == pytest.approx(radius)


@pytest.mark.parametrize("rule", sorted(RULES.keys() - {"turbo"}))
def test_lean_affects_turbo_only(rule):
    given, default = (Quadratic(rule, lean=lean, rule_options={"total_steps": 6}) for lean in (0.01, 0))
    moment = np.zeros(5)
    for theta in np.random.default_rng(1).normal(size=(3, 5)):
        offset = -RHO * unit(moment) if rule == "msam" and moment.any() else 0
        direction = default.compute_direction(theta, offset)
        assert np.array_equal(given.compute_direction(theta, offset), direction)
        moment = 0.9 * moment + direction


@pytest.mark.parametrize("settings", [*({"rule": rule} for rule in RULES), {"rule": "turbo", "lean": 1}], ids=str)
def test_the_first_steps_can_be_plain(settings):
    problem = Quadratic(**settings, plain_steps=2, sam_probability=1.0, rule_options={"total_steps": 20})
    for theta in (problem.theta, 10 * problem.theta):
        problem.assert_direction(theta, problem.A @ theta, 1)
    theta, g = 100 * problem.theta, problem.A @ problem.theta
    fraction = 0.1 * np.exp(1 - norm(g) / 40) * np.exp(1 - max(5, norm(10 * g) / 40))
    offset = 0.9 * 2 * RHO * max(fraction, 1e-3) * signs(g) if "lean" in settings else 0
    if settings["rule"] == "msam":
        offset = -RHO * unit(g)
    is_plain = np.array_equal(problem.compute_direction(theta, offset), Quadratic("none").compute_direction(theta))
    assert is_plain == (settings["rule"] == "none")


@given(total_steps=st.integers(3, 60), seed=st.integers(0, 10_000))
def test_default_turbo_takes_a_full_anchor_in_every_task(total_steps, seed):
    problem = Quadratic("turbo", seed, {"total_steps": total_steps}, **DEFAULT_SETTINGS)
    for theta in (10 * problem.theta, 5 * problem.theta):
        problem.assert_direction(theta, problem.A @ theta, 1)
    _, g_s, g_0, g_f = problem.compute_exact_gradients(problem.theta)
    problem.assert_direction(problem.theta, g_s + LAMBDA * g_f, 4)
    state = problem.rule.state_dict()
    np.testing.assert_allclose(torch.cat([state["g_vf.parts.0"], state["g_vf.parts.1"]]), unit(orthogonal(g_f, g_0)))
    assert state["flatness_gate.mean"].item() == pytest.approx(g_0 @ g_0)


@pytest.mark.parametrize("total_steps", [9, 10])
@pytest.mark.parametrize("settings", [{"rule": "turbo"}, {"rule": "turbo", "lean": 1}, {"rule": "cflat"}], ids=str)
def test_min_steps_affects_turbo_only(settings, total_steps):
    problem = Quadratic(**settings, min_steps=10, rule_options={"total_steps": total_steps})
    if settings["rule"] == "turbo" and total_steps == 9:
        for theta in (problem.theta, 10 * problem.theta, 100 * problem.theta):
            problem.assert_direction(theta, problem.A @ theta, 1)
    else:
        problem.compute_direction(problem.theta)
        assert problem.passes == 4 or problem.rule.lean.is_active(1)


def test_turbo_stops_at_the_proxy_when_its_gradient_does_not_trigger():
    problem = Quadratic("turbo", sharpness_gate=False, sharpness_cache=False)
    problem.compute_direction(problem.theta)
    problem.assert_direction(problem.theta / 2, problem.compute_exact_gradients(problem.theta / 2)[1], 3)


def test_turbo_without_gates_and_caches_is_cflat():
    off = dict.fromkeys(("sharpness_gate", "flatness_gate", "sharpness_cache", "flatness_cache"), False)
    problem = Quadratic("turbo", max_passes=1.25, lean=0.01, **off)
    for theta in np.random.default_rng(1).normal(size=(8, 5)):
        _, g_s, _, g_f = problem.compute_exact_gradients(theta)
        problem.assert_direction(theta, g_s + LAMBDA * g_f, 4)


@pytest.mark.parametrize(("rule", "spread"), [("turbo", "std"), ("turbo", "variance"), ("aesam", "std")])
def test_the_trend_gate_triggers_above_its_moving_average(rule, spread):
    problem = Quadratic(rule, trigger_spread=spread, rule_options={"total_steps": 60})
    triggered = []
    for step, theta in enumerate(np.random.default_rng(1).normal(size=(60, 5)) / 8):
        x = norm(problem.A @ theta) ** 2
        if step == 0:
            mu, sigma = x, 0
        mu = 0.9 * mu + 0.1 * x
        sigma = 0.9 * sigma + 0.1 * (x - mu) ** 2
        c = 1 - 2 * step / 60 if rule == "aesam" else 1
        triggered.append(step == 0 or x > mu + c * (sigma if spread == "variance" else sigma**0.5))
        is_plain = np.allclose(problem.compute_direction(theta), problem.A @ theta)
        assert is_plain != triggered[-1]
    assert 2 < sum(triggered) < 50


def test_cflat_plus_triggers_when_the_norm_reaches_its_sigmoid():
    problem = Quadratic("cflat_plus")
    height, passes = 5.0, set()
    for step, theta in enumerate(np.random.default_rng(1).normal(size=(30, 5)), start=1):
        g, g_s, _, g_f = problem.compute_exact_gradients(theta)
        error = height / (1 + np.exp(-0.01 * (step - 80))) - norm(g)
        height -= error
        problem.assert_direction(theta, *((g_s + LAMBDA * g_f, 4) if error <= 0 else (g, 1)))
        passes.add(problem.passes)
    assert passes == {1, 4}


def test_sssam_takes_sam_steps_at_its_probability():
    problem = Quadratic("sssam", sam_probability=0.25)
    g, g_s, _, _ = problem.compute_exact_gradients(problem.theta)
    for _ in range(400):
        direction = problem.compute_direction(problem.theta)
        np.testing.assert_allclose(direction, g if problem.passes == 1 else g_s)
    assert problem.rule.counts.rates()["passes_per_step"] == pytest.approx(1.25, abs=0.06)


@pytest.mark.parametrize(
    ("task", "num_tasks", "growth", "lifetime"),
    [(0, 10, 10, 5), (9, 10, 10, 14), (1, 3, 10, 8), (7, 3, 10, 15), (4, None, 10, 9), (9, 10, 0, 5)],
)
def test_the_schedule_spaces_the_anchors(task, num_tasks, growth, lifetime):
    options = {"task_index": task, "num_tasks": num_tasks}
    problem = Quadratic("turbo", reuse_growth=growth, sharpness_gate=False, flatness_gate=False, rule_options=options)
    passes = []
    for _ in range(lifetime + 1):
        problem.compute_direction(problem.theta)
        passes.append(problem.passes)
    assert passes == [4, *[2] * (lifetime - 1), 4]


@pytest.mark.parametrize("rule", RULES)
def test_a_zero_gradient_gives_a_zero_direction(rule):
    ungated = Quadratic(rule, sharpness_gate=False, flatness_gate=False)
    with_lean = Quadratic(rule, lean=1, rule_options={"total_steps": 6})
    for problem in 2 * [ungated, with_lean]:
        assert not problem.compute_direction(np.zeros(5)).any()


def test_a_cached_direction_that_is_only_rounding_error_adds_nothing():
    problem = Quadratic("looksam")
    problem.A = 3 * np.eye(5)
    problem.compute_direction(problem.theta)
    problem.assert_direction(problem.theta, 3 * problem.theta, 1)
