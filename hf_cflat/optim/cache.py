"""Turbo's cache of a direction that is reused between anchors."""

from hf_cflat.optim.vectors import Vector, VectorSpace, combine, divide_by_norm, scale

ROUNDING_NOISE = 1e-6
"""The relative residual that rounding leaves when a parallel vector is projected out."""


class DirectionCache:
    """Holds unit(g_vs) or unit(g_vf) from an anchor until it expires.

    Args:
        space: Allocates the buffer of the direction.
        name: The buffer's name, and the prefix of its tensors in a state dict.
        lifetime: Steps from an anchor until its direction expires. 1 disables the cache.
    """

    def __init__(self, space: VectorSpace, name: str, lifetime: int) -> None:
        self.space = space
        self.name = name
        self.lifetime = lifetime
        self.statistics: dict[str, float] = {"expires_at": 0}

    def is_valid(self, step: int) -> bool:
        """Return whether the direction has not expired.

        Args:
            step: The index of the current step.
        """
        return step < self.statistics["expires_at"]

    @property
    def direction(self) -> Vector:
        """The cached unit vector."""
        return self.space.buffers[self.name]

    def begin_anchor(self, base_gradient: Vector, base_norm: float) -> None:
        """Overwrite the expired direction with a gradient that the next pass will replace.

        Args:
            base_gradient: g for the sharpness cache, and g_0 for the flatness cache.
            base_norm: Its norm.
        """
        if self.lifetime > 1:
            self.space.store(self.name, base_gradient)
            self._base_norm = base_norm

    def end_anchor(self, perturbed_gradient: Vector, step: int) -> None:
        """Cache the direction of a gradient's component that is orthogonal to the base gradient.

        Args:
            perturbed_gradient: The gradient of the pass that followed `begin_anchor`.
            step: The index of the current step.
        """
        if self.lifetime == 1:
            return
        parallel_norm = divide_by_norm(self.space.dot(perturbed_gradient, self.direction), self._base_norm)
        combine(self.direction, perturbed_gradient, self.direction, -divide_by_norm(parallel_norm, self._base_norm))
        norm = self.space.norm(self.direction)
        scale(self.direction, 1 / norm if norm > ROUNDING_NOISE * abs(parallel_norm) else 0.0)
        self.statistics = {"expires_at": step + self.lifetime}
