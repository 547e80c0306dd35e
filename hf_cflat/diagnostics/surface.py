"""A loss as a function of some weights, with its first two derivatives."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor

from hf_cflat.diagnostics.flat_vectors import flatten_tensors

LossTerms = Callable[[], Iterable[Tensor]]
"""Yields terms that sum to the loss, such as one per batch. Each is differentiated before the next is computed."""


class LossSurface:
    """Evaluates a loss and its derivatives around the current weights, and restores them afterwards.

    Args:
        weights: The tensors that the loss is a function of.
        losses: Yields the terms of the loss.
    """

    def __init__(self, weights: Sequence[Tensor], losses: LossTerms) -> None:
        self.weights = weights
        self.losses = losses
        self.origin = flatten_tensors(weights)

    @torch.no_grad()
    def compute_loss(self, offset: Tensor | float = 0.0) -> float:
        """Return the loss.

        Args:
            offset: A flat vector that is added to the weights.
        """
        with self._offset_weights(offset):
            return sum(term.item() for term in self.losses())

    @torch.enable_grad()
    def compute_gradient(self, offset: Tensor | float = 0.0) -> Tensor:
        """Return the gradient as a flat vector.

        Args:
            offset: A flat vector that is added to the weights.
        """
        with self._offset_weights(offset):
            return self._sum_gradients(self.losses())

    @torch.enable_grad()
    def multiply_hessian(self, vector: Tensor) -> Tensor:
        """Return the Hessian-vector product at the current weights.

        Args:
            vector: A flat vector.
        """

        def compute_directional_derivative(term: Tensor) -> Tensor:
            gradient = torch.autograd.grad(term, self.weights, create_graph=True, materialize_grads=True)
            pairs = zip(gradient, self._split_vector(vector), strict=True)
            return torch.stack([(left * right).sum() for left, right in pairs]).sum()

        return self._sum_gradients(map(compute_directional_derivative, self.losses()))

    def _sum_gradients(self, terms: Iterable[Tensor]) -> Tensor:
        total = torch.zeros_like(self.origin)
        for term in terms:
            if term.requires_grad:  # A linear loss has a constant gradient.
                total += flatten_tensors(torch.autograd.grad(term, self.weights, materialize_grads=True))
        return total

    @contextmanager
    def _offset_weights(self, offset: Tensor | float) -> Iterator[None]:
        try:
            self._set_weights(self.origin + offset)
            yield
        finally:
            self._set_weights(self.origin)

    @torch.no_grad()
    def _set_weights(self, point: Tensor) -> None:
        for weight, part in zip(self.weights, self._split_vector(point), strict=True):
            weight.copy_(part)

    def _split_vector(self, vector: Tensor) -> list[Tensor]:
        parts = vector.split([weight.numel() for weight in self.weights])
        return [part.view(weight.shape) for part, weight in zip(parts, self.weights, strict=True)]
