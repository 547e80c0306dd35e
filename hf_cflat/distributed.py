"""Collective operations that keep the ranks synchronized when only some of them see an error or a signal."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from accelerate import PartialState
from accelerate.utils import gather_object

from hf_cflat.errors import InputError, SaveError


def has_process_group() -> bool:
    """Return whether a launcher has initialized a process group, even one of a single rank."""
    return torch.distributed.is_available() and torch.distributed.is_initialized()


def is_distributed() -> bool:
    """Return whether this process is one of several ranks."""
    return has_process_group() and torch.distributed.get_world_size() > 1


def is_main_process() -> bool:
    """Return whether this process is the first rank, or the only one."""
    return not is_distributed() or torch.distributed.get_rank() == 0


def all_reduce_max(*numbers: int) -> list[int]:
    """Return the maximum of each number over the ranks. Every rank must call this.

    Args:
        *numbers: This rank's values.
    """
    if not has_process_group():
        return list(numbers)
    tensor = torch.tensor(numbers, device=PartialState().device)
    torch.distributed.all_reduce(tensor, torch.distributed.ReduceOp.MAX)
    return tensor.tolist()


@contextmanager
def propagate_rank_errors() -> Iterator[None]:
    """End the block with a barrier, and raise an `InputError` or `SaveError` of any rank on all ranks."""
    try:
        yield
    except (InputError, SaveError) as error:
        if is_distributed():
            all_reduce_max(1)
            gather_object([error])
        raise
    (has_failed,) = all_reduce_max(0)
    if has_failed:
        raise gather_object([])[0]
