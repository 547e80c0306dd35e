"""The exact values of the four gradients that Turbo reuses, and their drift between steps."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from hf_cflat.diagnostics.flat_vectors import compute_dot, compute_norm, flatten_tensors
from hf_cflat.optim import RuleConfig, UpdateRule
from hf_cflat.optim.vectors import divide_by_norm


def compute_exact_gradients(
    model: nn.Module, run_pass: Callable[[], Tensor], rho: float, grad_scale: float = 1.0
) -> dict[str, Tensor]:
    """Return g, g_0, g_vs and g_vf as flat vectors, from the four passes of a C-Flat step that is not applied.

    Args:
        model: The model. Its weights, its buffers and the random generators are restored, and its gradients cleared.
        run_pass: Runs forward and backward on one batch, and returns the loss.
        rho: The perturbation radius.
        grad_scale: The loss scale of fp16 training, which is divided out.
    """
    rule = UpdateRule(model, RuleConfig("cflat", rho, plain_steps=0))
    gradients: list[Tensor] = []

    def run_recorded_pass() -> Tensor:
        loss = run_pass()
        parts = [torch.zeros_like(weight) if weight.grad is None else weight.grad for weight in rule.weights.values()]
        gradients.append(flatten_tensors(parts).div_(grad_scale))
        return loss

    with _restore_model_state(model):
        rule.backward(run_recorded_pass, grad_scale)
    g, g_s, g_0, perturbed_g_0 = gradients
    g_f = perturbed_g_0.sub_(g_0)
    return {"g": g, "g_0": g_0, "g_vs": _project_out(g_s, g), "g_vf": _project_out(g_f, g_0)}


def measure_drift(vector: Tensor, previous: Tensor | None) -> dict[str, float | None]:
    """Return a vector's `norm`, and its `distance` and `cosine` to its previous value, or None where undefined.

    Args:
        vector: The current value.
        previous: The value at the previous measurement, if there is one.
    """
    norm = compute_norm(vector)
    if previous is None or previous.shape != vector.shape:  # The trainable weights have changed.
        return {"norm": norm, "distance": None, "cosine": None}
    previous = previous.to(vector.device)
    norm_product = norm * compute_norm(previous)
    cosine = max(-1.0, min(1.0, compute_dot(vector, previous) / norm_product)) if norm_product else None
    return {"norm": norm, "distance": compute_norm(vector - previous), "cosine": cosine}


def _project_out(vector: Tensor, base: Tensor) -> Tensor:
    return vector.sub_(base, alpha=divide_by_norm(compute_dot(vector, base), compute_dot(base, base)))


@contextmanager
def _restore_model_state(model: nn.Module) -> Iterator[None]:
    """A rule undoes its later passes, but not the first one's effects on BatchNorm and on the random generators."""
    device = next(model.parameters()).device
    buffers = [(buffer, buffer.clone()) for buffer in model.buffers()]
    try:
        with torch.random.fork_rng([] if device.type == "cpu" else [device], device_type=device.type):
            yield
    finally:
        model.zero_grad()
        for buffer, saved in buffers:
            buffer.copy_(saved)
