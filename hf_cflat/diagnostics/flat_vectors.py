"""A vector over all weights as one flat tensor, the form that SciPy and checkpoint files need."""

from collections.abc import Sequence

import torch
from torch import Tensor


def flatten_tensors(tensors: Sequence[Tensor]) -> Tensor:
    """Concatenate tensors into one detached vector, on the device of the first.

    Args:
        tensors: Tensors of any shapes.
    """
    return torch.cat([tensor.detach().flatten().to(tensors[0].device) for tensor in tensors])


def compute_dot(left: Tensor, right: Tensor) -> float:
    """Return the dot product of two vectors.

    Args:
        left: A flat vector.
        right: A flat vector of the same length.
    """
    # `sum` uses pairwise summation. On a CPU, `torch.dot` and `norm` have an error of about 1% over all weights.
    return (left * right).sum().item()


def compute_norm(vector: Tensor) -> float:
    """Return the Euclidean norm of a vector.

    Args:
        vector: A flat vector.
    """
    return compute_dot(vector, vector) ** 0.5
