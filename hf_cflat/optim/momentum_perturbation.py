"""Momentum-SAM (Becker et al., arXiv:2401.12033): the first moment m replaces SAM's ascent, so a step takes one pass.

direction = ∇L(θ − ρ·unit(m))

The sign is the opposite of SAM's. The offset continues the optimizer's motion, and overshoots the batch's minimum.
"""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch.optim import Optimizer

from hf_cflat.errors import InputError
from hf_cflat.optim.vectors import Vector, VectorSpace, add, rescale, scale

_MOMENT_KEYS = ("exp_avg", "momentum_buffer")


def check_first_moment(optimizer: Optimizer) -> None:
    """Raise `InputError` if an optimizer's hyperparameters show that it will keep no first moment.

    Args:
        optimizer: The optimizer, which need not have taken a step.
    """
    for group in optimizer.param_groups:
        if not any(group.get(name) for name in ("momentum", "betas", "beta1")):
            raise _build_missing_moment_error(optimizer)


def _build_missing_moment_error(optimizer: Optimizer) -> InputError:
    name = type(getattr(optimizer, "optimizer", optimizer)).__name__  # Accelerate wraps it.
    return InputError(
        f"rule='msam' perturbs along the optimizer's first moment, and this {name} keeps none. "
        "Use AdamW, or SGD with momentum (optim_args='momentum=0.9'), or another rule."
    )


class MomentumPerturbation:
    """Offsets the weights by −ρ·unit(m), without reading any value from the device.

    Args:
        space: The trainable weights, and the rule's buffers.
        radius: The norm of the offset (ρ).
        optimizer: Holds m, as `exp_avg` or `momentum_buffer`. With None, m is a moving average of the directions.
        decay: The decay of that moving average.
    """

    name = "momentum"

    def __init__(self, space: VectorSpace, radius: float, optimizer: Optimizer | None, decay: float) -> None:
        if optimizer is not None:
            check_first_moment(optimizer)
        self.space = space
        self.radius = radius
        self.optimizer = optimizer
        self.decay = decay

    def is_active(self, step: int) -> bool:
        """Return whether there is a first moment yet.

        Args:
            step: The index of the current step.
        """
        return bool(self._find_moments()[1])

    @contextmanager
    def apply_offset(self, step: int) -> Iterator[None]:
        """Add the offset to the weights for the duration of the block.

        Args:
            step: The index of the current step.
        """
        indices, moments = self._find_moments()
        norm = self.space.compute_norm_on_device(moments)
        with self.space.preserve_weights() as origin:
            # `add` would read the factor from the device, so the weights serve as the buffer of the offset.
            weights = [self.space.weights[index] for index in indices]
            rescale(weights, moments, torch.where(norm > 0, -self.radius / norm, 0.0))
            add(weights, [origin[index] for index in indices], 1)
            yield

    def update_offset(self, direction: Vector, norm: float, grad_scale: float) -> None:
        """Update the moving average, unless the optimizer holds the first moment.

        Args:
            direction: This step's gradient.
            norm: Its norm.
            grad_scale: The loss scale that both include.
        """
        if self.optimizer is not None:
            return
        if self.name in self.space.buffers:
            scale(self.space.buffers[self.name], self.decay)
            add(self.space.buffers[self.name], direction, 1 / grad_scale)
        else:
            rescale(self.space.get_buffer(self.name), direction, 1 / grad_scale)

    def _find_moments(self) -> tuple[list[int], Vector]:
        """Return the indices of the weights that have a first moment, and those moments."""
        if self.optimizer is None:
            moments = self.space.buffers.get(self.name, [])
            return list(range(len(moments))), moments
        indices, moments, states = [], [], self.optimizer.state  # `load_state_dict` replaces this mapping.
        for index, weight in enumerate(self.space.weights):
            state = states.get(weight)
            if not state:  # The weight has had no gradient yet.
                continue
            moment = next((state[key] for key in _MOMENT_KEYS if key in state), None)
            if moment is None or moment.shape != weight.shape:
                raise _build_missing_moment_error(self.optimizer)
            indices.append(index)
            moments.append(moment)
        return indices, moments
