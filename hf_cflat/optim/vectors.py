"""In-place arithmetic on vectors that span a model, with one tensor for each trainable weight.

Each function dispatches a fixed number of kernels, however many tensors a vector has.
Under FSDP2 the tensors are DTensors. Each rank then works on its own shards, and only sums are reduced across ranks.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, TypeGuard

import torch
from torch import Tensor
from torch._utils import _flatten_dense_tensors

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup
    from torch.distributed.tensor import DTensor

Vector = list[Tensor]
_UNSHARDED_TYPES = {Tensor, torch.nn.Parameter}
_DOT_PARTITION_COUNT = 7
"""A dot product copies one partition at a time. A prime spreads the repeating layers of a model evenly."""


class VectorSpace:
    """Owns the rule's buffers, and computes norms and dot products that are equal on all ranks.

    Args:
        weights: The trainable weights, whose layout every vector shares.
        broadcast_fn: With several ranks, returns the first rank's value of a scalar.
    """

    def __init__(self, weights: Vector, broadcast_fn: Callable[[Tensor], Tensor] | None) -> None:
        self.weights = weights
        self.buffers: dict[str, Vector] = {}
        self._broadcast_fn = broadcast_fn
        self._is_sharded = any(map(is_sharded, weights))

    def get_buffer(self, name: str) -> Vector:
        """Return a persistent vector, which is allocated on first use.

        Args:
            name: The buffer's name.
        """
        if name not in self.buffers:
            self.buffers[name] = [torch.empty_like(weight) for weight in self.weights]
        return self.buffers[name]

    def store(self, name: str, vector: Vector) -> Vector:
        """Copy a vector into a buffer, and return the buffer.

        Args:
            name: The buffer's name.
            vector: The values to copy.
        """
        copy(self.get_buffer(name), vector)
        return self.buffers[name]

    @contextmanager
    def preserve_weights(self) -> Iterator[Vector]:
        """Yield a copy of the weights, and restore them from it. Subtracting an offset would give other bits."""
        origin = self.store("origin", self.weights)
        try:
            yield origin
        finally:
            copy(self.weights, origin)

    def norm(self, vector: Vector, loss: Tensor | None = None) -> float:
        """Return the Euclidean norm.

        Args:
            vector: The vector to measure.
            loss: If it is not finite, the result is NaN. That saves a second synchronization with the device.
        """
        return self.compute_norm_on_device(vector, loss).item()

    def compute_norm_on_device(self, vector: Vector, loss: Tensor | None = None) -> Tensor:
        """Return the Euclidean norm as a scalar tensor, without synchronizing with the device.

        Args:
            vector: The vector to measure.
            loss: If it is not finite, the result is NaN.
        """
        norm = self._dot(vector, vector).sqrt() if self._is_sharded else torch.nn.utils.get_total_norm(vector)
        return self._broadcast(norm if loss is None else norm + (0 * loss).sum().to(norm))

    def dot(self, left: Vector, right: Vector) -> float:
        """Return the dot product.

        Args:
            left: The first vector.
            right: The second vector.
        """
        return self._broadcast(self._dot(left, right)).item()

    def _dot(self, left: Vector, right: Vector) -> Tensor:
        partitions: dict[tuple[int, torch.device, tuple[ProcessGroup, ...]], list[int]] = {}
        for index, tensor in enumerate(left):
            key = index % _DOT_PARTITION_COUNT, tensor.device, _get_shard_groups(tensor)
            partitions.setdefault(key, []).append(index)
        left_shards, right_shards = _get_local_shards(left), _get_local_shards(right)
        terms: dict[tuple[ProcessGroup, ...], Vector] = {}
        for (*_, groups), indices in partitions.items():
            partial_sum = _sum_products([left_shards[i] for i in indices], [right_shards[i] for i in indices])
            terms.setdefault(groups, []).append(partial_sum.to(left[0].device))
        return torch.stack([_sum_over_shards(torch.stack(sums).sum(), groups) for groups, sums in terms.items()]).sum()

    def _broadcast(self, scalar: Tensor) -> Tensor:
        return self._broadcast_fn(scalar) if self._broadcast_fn else scalar


def copy(target: Vector, source: Vector) -> None:
    """Set target = source.

    Args:
        target: The vector to overwrite.
        source: The values.
    """
    torch._foreach_copy_(_get_local_shards(target), _get_local_shards(source))


def add(target: Vector, source: Vector, factor: float) -> None:
    """Set target += factor · source.

    Args:
        target: The vector to update.
        source: The vector to add.
        factor: Its multiplier.
    """
    torch._foreach_add_(_get_local_shards(target), _get_local_shards(source), alpha=factor)


def combine(target: Vector, base: Vector, source: Vector, factor: float) -> None:
    """Set target = base + factor · source.

    Args:
        target: The vector to overwrite. It may be `base` or `source`.
        base: The first term.
        source: The second term.
        factor: The multiplier of `source`.
    """
    if target is source:
        scale(target, factor)
        return add(target, base, 1)
    if target is not base:
        copy(target, base)
    add(target, source, factor)


def scale(target: Vector, factor: float | Tensor) -> None:
    """Set target *= factor.

    Args:
        target: The vector to update.
        factor: Its multiplier. A scalar tensor is not read by the host.
    """
    shards = _get_local_shards(target)
    if not isinstance(factor, Tensor):
        torch._foreach_mul_(shards, factor)
        return
    for device in {shard.device for shard in shards}:
        torch._foreach_mul_([shard for shard in shards if shard.device == device], factor.to(device))


def rescale(target: Vector, source: Vector, factor: float | Tensor) -> None:
    """Set target = factor · source.

    Args:
        target: The vector to overwrite.
        source: The values.
        factor: Their multiplier.
    """
    copy(target, source)
    scale(target, factor)


def clip(target: Vector, source: Vector, bound: float) -> None:
    """Set target = source, with each entry clamped.

    Args:
        target: The vector to overwrite.
        source: The values.
        bound: The maximum absolute value of an entry.
    """
    copy(target, source)
    torch._foreach_clamp_min_(_get_local_shards(target), -bound)
    torch._foreach_clamp_max_(_get_local_shards(target), bound)


def divide_by_norm(numerator: float, norm: float) -> float:
    """Return numerator / norm, or 0 for a zero vector, which has no direction.

    Args:
        numerator: The value to divide.
        norm: A vector's norm.
    """
    return numerator / norm if norm > 0 else 0.0


def is_sharded(tensor: Tensor) -> TypeGuard["DTensor"]:
    """Return whether a tensor is a DTensor, without importing that slow module.

    Args:
        tensor: The tensor to test.
    """
    return hasattr(tensor, "device_mesh")


def gather_full_tensor(tensor: Tensor) -> Tensor:
    """Return the unsharded tensor. Every rank must call this.

    Args:
        tensor: A tensor that may be sharded.
    """
    return tensor.full_tensor() if is_sharded(tensor) else tensor


def load_tensor(target: Tensor, source: Tensor) -> None:
    """Copy a saved tensor, and shard it if necessary.

    Args:
        target: The tensor to overwrite, which may be sharded.
        source: The values, unsharded or sharded like `target`.
    """
    if is_sharded(target) and not is_sharded(source):
        from torch.distributed.tensor import distribute_tensor  # Slow to import.

        source = distribute_tensor(source, target.device_mesh, target.placements, src_data_rank=None)
    target.copy_(source)


def _sum_products(left: Vector, right: Vector) -> Tensor:
    """Use `sum`, which adds pairwise. On a CPU, `dot` over a complete model has an error of about 1% in fp32."""
    # One tensor would be flattened to a view, and not to a copy.
    products = _flatten_dense_tensors([*left, left[0].new_zeros(1)])
    parts = products[:-1].split([tensor.numel() for tensor in left])
    torch._foreach_mul_(list(map(Tensor.view_as, parts, left)), right)
    return products.sum()


def _get_local_shards(vector: Vector) -> Vector:
    if _UNSHARDED_TYPES.issuperset(map(type, vector)):
        return vector
    return [tensor.to_local() if is_sharded(tensor) else tensor for tensor in vector]


def _get_shard_groups(tensor: Tensor) -> tuple["ProcessGroup", ...]:
    """Return the process groups over which a tensor is sharded. Groups that replicate it are omitted."""
    if not is_sharded(tensor):
        return ()
    dimensions = [index for index, placement in enumerate(tensor.placements) if not placement.is_replicate()]
    return tuple(tensor.device_mesh.get_group(index) for index in dimensions)


def _sum_over_shards(partial_sum: Tensor, groups: tuple["ProcessGroup", ...]) -> Tensor:
    for group in groups:
        torch.distributed.all_reduce(partial_sum, group=group)
    return partial_sum
