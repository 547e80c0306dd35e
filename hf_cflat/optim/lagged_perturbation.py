"""The optional `lean`: the previous step's gradient replaces SAM's ascent, so every step takes one pass.

d  = ∇L(θ + (1 − i/T)·r·u)                                           the direction, in step i of T
u' = unit(d, clipped to approximately its signs)
r' = r · exp(1 − max(u·u' / MAX_OFFSET_COSINE, ‖d‖ / MAX_GRADIENT_NORM))    at most R
"""

import math
from collections.abc import Iterator
from contextlib import contextmanager

from hf_cflat.optim.vectors import Vector, VectorSpace, add, clip, divide_by_norm, rescale

CLIP_BOUND = 0.01
"""In units of the direction's root mean square. Exact signs would give rounding noise the weight of any other entry."""
MAX_OFFSET_COSINE = 0.2
"""The radius shrinks while successive offsets have a higher cosine. The offset then dominates the gradient, and the
optimizer destroys the model's features to cancel it."""
MAX_GRADIENT_NORM = 40.0
"""The radius also shrinks while gradients have a higher norm. DINOv2 degrades before the cosine rises."""
INITIAL_RADIUS_FRACTION, MIN_RADIUS_FRACTION = 0.1, 1e-3
"""Fractions of the maximum radius. Too large a radius degrades a model within a few steps, so a task starts low."""


class LaggedPerturbation:
    """Holds r·u, the offset at which the next step computes its gradient.

    Args:
        space: Allocates the buffer of the offset.
        mean_radius: The mean radius of a task in which it never shrinks. It is R/2, since the offset decays.
        total_steps: The offset decays to zero over these steps, so that the task ends fitted to unperturbed weights.
    """

    name = "lean"

    def __init__(self, space: VectorSpace, mean_radius: float, total_steps: int) -> None:
        self.space = space
        self.max_radius = 2 * mean_radius
        self.total_steps = total_steps
        self._weight_count = sum(weight.numel() for weight in space.weights)

    def is_active(self, step: int) -> bool:
        """Return whether there is a non-zero offset to apply.

        Args:
            step: The index of the current step.
        """
        return self.name in self.space.buffers and step < self.total_steps

    @contextmanager
    def apply_offset(self, step: int) -> Iterator[None]:
        """Add the decayed offset to the weights for the duration of the block.

        Args:
            step: The index of the current step.
        """
        with self.space.preserve_weights():
            add(self.space.weights, self.space.buffers[self.name], 1 - step / self.total_steps)
            yield

    def update_offset(self, direction: Vector, norm: float, grad_scale: float) -> None:
        """Compute the next step's offset.

        Args:
            direction: This step's gradient.
            norm: Its norm.
            grad_scale: The loss scale that both include.
        """
        signs = self.space.get_buffer("origin")  # Unused between passes.
        clip(signs, direction, CLIP_BOUND * norm / math.sqrt(self._weight_count))
        signs_norm = self.space.norm(signs)
        radius, cosine = INITIAL_RADIUS_FRACTION * self.max_radius, 0.0
        offset = self.space.buffers.get(self.name)
        if offset is not None:
            radius = self.space.norm(offset)
            cosine = divide_by_norm(self.space.dot(offset, signs), radius * signs_norm)
        radius *= math.exp(1 - max(cosine / MAX_OFFSET_COSINE, norm / grad_scale / MAX_GRADIENT_NORM))
        radius = min(max(radius, MIN_RADIUS_FRACTION * self.max_radius), self.max_radius)
        rescale(self.space.get_buffer(self.name), signs, divide_by_norm(radius, signs_norm))
