"""The flatness of a loss around the current weights."""

import logging
import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, TypedDict

import numpy as np
import torch
from scipy.sparse.linalg import ArpackNoConvergence, LinearOperator, eigsh
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from hf_cflat.compat import get_eigsh_seed_options
from hf_cflat.diagnostics.flat_vectors import compute_dot, compute_norm, flatten_tensors
from hf_cflat.diagnostics.surface import LossSurface, LossTerms
from hf_cflat.errors import InputError
from hf_cflat.optim import RuleConfig
from hf_cflat.optim.vectors import divide_by_norm
from hf_cflat.validation import COUNT, POSITIVE, SEED, Range, check_ranges

LANCZOS_VECTORS = 10
"""Each vector is as large as the weights."""
LANCZOS_RESTARTS = 30
LANCZOS_TOLERANCE = 1e-3

_AT_LEAST_TWO = Range("an integer of 2 or more", lambda value: COUNT.predicate(value) and value >= 2)
_ODD = Range("an odd number of 3 or more", lambda value: _AT_LEAST_TWO.predicate(value) and value % 2 == 1)

logger = logging.getLogger("hf_cflat")


@dataclass
class FlatnessConfig:
    """The settings of `measure_flatness`. Each field's `help` documents it."""

    rho: float = field(default=RuleConfig.rho, metadata={"help": "Radius within which the loss is maximized."})
    seed: int = field(default=0, metadata={"help": "Seed of every random draw."})
    ascent_steps: int = field(default=5, metadata={"help": "Steps in each of the two gradient ascents."})
    trace_probes: int = field(
        default=30, metadata={"help": "Random vectors for the Hessian's trace. Four times as many halve its error."}
    )
    slice_points: int = field(default=11, metadata={"help": "Grid points along each axis of the slice."})
    slice_extent: float = field(
        default=0.5, metadata={"help": "Half-width of the slice, as a fraction of each filter's norm."}
    )

    def __post_init__(self) -> None:
        check_ranges(
            self,
            rho=POSITIVE,
            seed=SEED,
            ascent_steps=COUNT,
            trace_probes=_AT_LEAST_TWO,
            slice_points=_ODD,
            slice_extent=POSITIVE,
        )


class LandscapeSlice(TypedDict):
    """The loss on a grid: `losses[i][j]` is at `offsets[j]` and `offsets[i]` along two random directions."""

    offsets: list[float]
    losses: list[list[float | None]]


def measure_flatness(
    weights: Sequence[Tensor], losses: LossTerms, config: FlatnessConfig | None = None
) -> dict[str, Any]:
    """Measure the sharpness, the Hessian's top eigenvalue and trace, and a slice of the loss landscape.

    Args:
        weights: The tensors to differentiate by. Each must require a gradient. Their values are restored.
        losses: Yields terms that sum to the loss, and the same terms on every call.
        config: The settings. Default: `FlatnessConfig()`.

    Returns:
        The `loss`, the `gradient_norm` and these metrics, by name:
        `sharpness`, the largest increase of the loss that gradient ascent finds within `rho`, which is a lower bound;
        `one_step_sharpness`, L(θ + ρ·unit(g)) − L(θ), which is what SAM measures;
        `top_eigenvalue`, the Hessian's algebraically largest, or None if the iteration does not converge;
        `trace` and `trace_standard_error`, by Hutchinson's estimator;
        `slice`, the loss over two random directions, in which each filter has the norm of the corresponding weight.

    Raises:
        InputError: If the loss or its gradient is not finite.
    """
    config, surface = config or FlatnessConfig(), LossSurface(list(weights), losses)
    with sdpa_kernel(SDPBackend.MATH):  # The fused kernels have no second derivative.
        loss, gradient = surface.compute_loss(), surface.compute_gradient()
        if not math.isfinite(loss + compute_norm(gradient)):
            raise InputError(
                f"The loss is {loss:g} and its gradient's norm is {compute_norm(gradient):g}, so the flatness is "
                "undefined. Check the weights and the data for NaN."
            )
        logger.info("Measuring the Hessian's top eigenvalue.")
        eigenvalue, eigenvector = _compute_top_eigenpair(surface, config.seed)
        logger.info("Measuring the sharpness.")
        gradient_losses = _run_gradient_ascent(surface, gradient, config)
        # At a minimum the gradient is zero, and the loss increases fastest along the eigenvector.
        eigenvector_losses = _run_gradient_ascent(
            surface, eigenvector * math.copysign(1, compute_dot(eigenvector, gradient)), config
        )
        logger.info("Measuring the Hessian's trace.")
        trace_estimates = _estimate_trace(surface, config)
        logger.info("Measuring a slice of the landscape.")
        landscape = _compute_slice(surface, config)
    return {
        "rho": config.rho,
        "num_weights": len(surface.origin),
        "loss": loss,
        "gradient_norm": compute_norm(gradient),
        "sharpness": max(loss, *gradient_losses, *eigenvector_losses) - loss,
        "one_step_sharpness": gradient_losses[0] - loss,
        "top_eigenvalue": eigenvalue,
        "trace": statistics.fmean(trace_estimates),
        "trace_standard_error": statistics.stdev(trace_estimates) / math.sqrt(len(trace_estimates)),
        "slice": landscape,
    }


def _compute_top_eigenpair(surface: LossSurface, seed: int) -> tuple[float | None, Tensor]:
    """Return the algebraically largest eigenvalue, or None if Lanczos does not converge, and its eigenvector."""
    size, generator = len(surface.origin), np.random.default_rng(seed)

    def to_tensor(vector: np.ndarray) -> Tensor:
        return torch.tensor(vector).flatten().to(surface.origin)

    def multiply_hessian(vector: np.ndarray) -> np.ndarray:
        return surface.multiply_hessian(to_tensor(vector)).float().cpu().numpy()

    vector = generator.standard_normal(size, dtype=np.float32)
    # ARPACK rejects a 1 x 1 matrix, and the zero Hessian of a one-class model. Any vector is their eigenvector.
    if size > 1 and multiply_hessian(vector).any():
        limits = {"ncv": min(size, LANCZOS_VECTORS), "maxiter": LANCZOS_RESTARTS, "tol": LANCZOS_TOLERANCE}
        try:
            hessian = LinearOperator((size, size), multiply_hessian, dtype=np.float32)
            _, vector = eigsh(hessian, k=1, which="LA", v0=vector, **limits, **get_eigsh_seed_options(generator))
        except ArpackNoConvergence:
            logger.warning("The Hessian's top eigenvalue did not converge, so top_eigenvalue is null.")
            return None, to_tensor(vector)
    # The Rayleigh quotient is more accurate than ARPACK's eigenvalue, which comes from long sums in fp32.
    top = to_tensor(vector)
    return compute_dot(top, surface.multiply_hessian(top)) / compute_dot(top, top), top


def _run_gradient_ascent(surface: LossSurface, direction: Tensor, config: FlatnessConfig) -> list[float]:
    """Return the loss after each step of ε ← ρ·unit(∇L(θ + ε)). Starting from g, the first is SAM's perturbed loss."""
    losses = []
    for steps_left in reversed(range(config.ascent_steps)):
        offset = direction * divide_by_norm(config.rho, compute_norm(direction))
        losses.append(surface.compute_loss(offset))
        if steps_left:
            direction = surface.compute_gradient(offset)
    return losses


def _estimate_trace(surface: LossSurface, config: FlatnessConfig) -> list[float]:
    """Return Hutchinson's estimates: for v of random signs, the mean of v·Hv is the trace."""
    generator, origin = torch.Generator().manual_seed(config.seed), surface.origin
    estimates = []
    for _ in range(config.trace_probes):
        signs = 2 * torch.empty(len(origin)).bernoulli_(0.5, generator=generator).to(origin) - 1
        estimates.append(compute_dot(signs, surface.multiply_hessian(signs)))
    return estimates


def _compute_slice(surface: LossSurface, config: FlatnessConfig) -> LandscapeSlice:
    generator, half_count = torch.Generator().manual_seed(config.seed), config.slice_points // 2
    x_axis, y_axis = (
        flatten_tensors([_sample_filter_normalized(weight, generator) for weight in surface.weights]) for _ in range(2)
    )
    offsets = [config.slice_extent * point / half_count for point in range(-half_count, half_count + 1)]
    rows = [[surface.compute_loss(x * x_axis + y * y_axis) for x in offsets] for y in offsets]
    return {"offsets": offsets, "losses": [[loss if math.isfinite(loss) else None for loss in row] for row in rows]}


def _sample_filter_normalized(weight: Tensor, generator: torch.Generator) -> Tensor:
    """Return a direction whose filters have the norms of the weight's (Li et al., 2018), or zero for a 1-D weight."""
    if weight.ndim < 2:
        return torch.zeros_like(weight)
    filters = weight.detach().flatten(1)
    noise = torch.randn(filters.shape, generator=generator).to(filters)
    return torch.nn.functional.normalize(noise) * filters.norm(dim=1, keepdim=True)
