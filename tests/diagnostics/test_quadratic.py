"""Every metric on L(θ) = ½(θ − m)·H(θ − m), which has closed forms."""

import math

import numpy as np
import pytest
import torch
from scipy.optimize import brentq
from torch import nn

from hf_cflat import CFlatTurboConfig, CFlatTurboTrainer, GradientDiagnostics, InputError
from hf_cflat.diagnostics import FlatnessConfig, flatness, measure_flatness
from hf_cflat.formats.diagnostics import GRADIENTS
from tests import tiny

RHO, LEARNING_RATE = 0.3, 0.05
GENERATOR = np.random.default_rng(0)
EIGENVECTORS = np.linalg.qr(GENERATOR.normal(size=(24, 24)))[0]
START = GENERATOR.normal(size=24)
EIGENVALUES = np.linspace(0.5, 4, 24)


def make_hessian(eigenvalues):
    return EIGENVECTORS * eigenvalues @ EIGENVECTORS.T


def normalize_vector(vector):
    return vector / np.linalg.norm(vector)


class Quadratic(nn.Module):
    def __init__(self, hessian, minimum=0.0):
        super().__init__()
        self.hessian, self.minimum = torch.tensor(hessian).float(), torch.tensor(minimum).float()
        self.filters = nn.Parameter(torch.tensor(START[:20]).float().view(4, 5))
        self.bias = nn.Parameter(torch.tensor(START[20:]).float())
        self.unused = nn.Parameter(torch.zeros(()))

    def forward(self, labels=None):
        offset = torch.cat([self.filters.flatten(), self.bias]) - self.minimum
        return {"loss": offset @ self.hessian @ offset / 2}


def measure_quadratic(hessian, minimum=0.0, **settings):
    model = Quadratic(hessian, minimum)
    config = FlatnessConfig(**{"rho": RHO, "slice_points": 3} | settings)
    metrics = measure_flatness(model.parameters(), lambda: (model()["loss"] * part for part in (0.25, 0.75)), config)
    tiny.assert_same_weights(model, Quadratic(hessian))
    return metrics


def train_and_read_records(model, output_dir):
    settings = {"optim": "sgd", "learning_rate": LEARNING_RATE, "lr_scheduler_type": "constant", "max_grad_norm": 0}
    args = CFlatTurboConfig(output_dir, rule="none", rho=RHO, max_steps=16, use_cpu=True, disable_tqdm=True, **settings)
    CFlatTurboTrainer(model, args, train_dataset=[{"labels": 0}] * 8, callbacks=[GradientDiagnostics()]).train()
    return GRADIENTS.read(output_dir, 0)["records"]


def compute_expected_vectors(step):
    hessian = make_hessian(EIGENVALUES)
    g = hessian @ np.linalg.matrix_power(np.eye(24) - LEARNING_RATE * hessian, step - 1) @ START
    g_change = RHO * hessian @ normalize_vector(g)
    g_0 = g + RHO * hessian @ normalize_vector(g_change)
    g_f = RHO * hessian @ normalize_vector(g_0)
    return {
        "g": g,
        "g_0": g_0,
        "g_vs": g_change - g_change @ normalize_vector(g) * normalize_vector(g),
        "g_vf": g_f - g_f @ normalize_vector(g_0) * normalize_vector(g_0),
    }


@pytest.mark.parametrize("uses_grad_scaler", [False, True])
def test_the_gradients_norms_distances_and_cosines(tmp_path, monkeypatch, uses_grad_scaler):
    if uses_grad_scaler:
        tiny.enable_cpu_grad_scaler(monkeypatch)
    records = train_and_read_records(Quadratic(make_hessian(EIGENVALUES)), str(tmp_path))
    assert [record["step"] for record in records] == [5, 10, 15]
    for record in records:
        for name, current in compute_expected_vectors(record["step"]).items():
            expected = {"norm": np.linalg.norm(current), "distance": None, "cosine": None}
            if record["step"] > 5:
                previous = compute_expected_vectors(record["step"] - 5)[name]
                expected |= {
                    "distance": np.linalg.norm(current - previous),
                    "cosine": normalize_vector(current) @ normalize_vector(previous),
                }
            assert record[name] == {key: value and pytest.approx(value, rel=1e-3) for key, value in expected.items()}


def test_a_zero_gradient_has_no_cosine(tmp_path):
    assert train_and_read_records(Quadratic(make_hessian(EIGENVALUES), START), str(tmp_path))[1]["g_vf"] == {
        "norm": 0,
        "distance": 0,
        "cosine": None,
    }


def test_an_overflow_in_a_measurement_drops_only_that_record(tmp_path):
    model, passes = Quadratic(make_hessian(EIGENVALUES)), iter(range(1, 100))
    # Nine steps and one measurement come before the second measurement's passes.
    model.register_forward_hook(lambda *call: {"loss": call[-1]["loss"] * (math.inf if next(passes) == 16 else 1)})
    records = train_and_read_records(model, str(tmp_path))
    assert [(record["step"], record["g"]["distance"]) for record in records] == [(5, None), (15, None)]
    assert records[1]["g"]["norm"] == pytest.approx(np.linalg.norm(compute_expected_vectors(15)["g"]), rel=1e-4)


def test_sharpness_away_from_the_minimum():
    hessian = make_hessian(EIGENVALUES)
    metrics, g = measure_quadratic(hessian), hessian @ START
    assert metrics["loss"] == pytest.approx(START @ g / 2)
    assert metrics["gradient_norm"] == pytest.approx(np.linalg.norm(g))
    assert metrics["one_step_sharpness"] == pytest.approx(
        RHO * (g + RHO / 2 * hessian @ normalize_vector(g)) @ normalize_vector(g), rel=1e-5
    )

    def solve_perturbation(multiplier):
        return np.linalg.solve(multiplier * np.eye(24) - hessian, g)

    step = solve_perturbation(
        brentq(lambda multiplier: np.linalg.norm(solve_perturbation(multiplier)) - RHO, 4.001, 1e3)
    )
    assert metrics["sharpness"] == pytest.approx((g + hessian @ step / 2) @ step, rel=1e-5)


def test_sharpness_at_the_minimum():
    metrics = measure_quadratic(make_hessian(EIGENVALUES), START)
    assert metrics["one_step_sharpness"] == 0
    assert metrics["sharpness"] == pytest.approx(RHO**2 * 4 / 2, rel=1e-4)


@pytest.mark.oldest
def test_the_top_eigenvalue_is_the_algebraically_largest():
    assert measure_quadratic(make_hessian(np.linspace(-9, 2, 24)))["top_eigenvalue"] == pytest.approx(2, rel=1e-4)


def test_an_eigenvalue_that_does_not_converge_leaves_the_other_metrics(monkeypatch):
    monkeypatch.setattr(flatness, "LANCZOS_RESTARTS", 1)
    monkeypatch.setattr(flatness, "LANCZOS_VECTORS", 3)
    metrics = measure_quadratic(np.diag(EIGENVALUES))
    assert metrics["top_eigenvalue"] is None and metrics["trace"] == pytest.approx(EIGENVALUES.sum())


def test_the_trace_and_its_standard_error():
    hessian = make_hessian(EIGENVALUES)
    metrics = measure_quadratic(hessian, trace_probes=300)
    error = math.sqrt(2 * ((hessian**2).sum() - (hessian.diagonal() ** 2).sum()) / 300)
    assert metrics["trace_standard_error"] == pytest.approx(error, rel=0.15)
    assert metrics["trace"] == pytest.approx(EIGENVALUES.sum(), abs=3 * error)


def test_the_slice_moves_each_filter_by_its_own_norm_and_no_bias():
    curvatures = np.array([1, 2, 3, 4])
    hessian = np.diag([*curvatures.repeat(5), 50, 50, 50, 50])
    landscape = measure_quadratic(hessian, START, slice_points=5, slice_extent=1)["slice"]
    offsets, losses = np.array(landscape["offsets"]), np.array(landscape["losses"])
    assert offsets.tolist() == [-1, -0.5, 0, 0.5, 1]
    expected = offsets**2 / 2 * (curvatures @ (START[:20].reshape(4, 5) ** 2).sum(1))
    np.testing.assert_allclose([losses[2], losses[:, 2]], [expected, expected], rtol=1e-5)
    assert losses[4, 4] + losses[0, 4] == pytest.approx(4 * expected[4]) and losses[0, 4] > 0


def test_a_constant_loss_gives_zeros_and_a_nan_is_rejected():
    metrics = measure_quadratic(np.zeros((24, 24)))
    assert [metrics[key] for key in ("sharpness", "top_eigenvalue", "trace")] == [0, 0, 0]
    with pytest.raises(InputError, match="The loss is nan"):
        measure_quadratic(np.full((24, 24), np.nan))
