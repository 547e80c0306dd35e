"""Setup and teardown of a process that `accelerate launch` or `torchrun` has started."""

import gc
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import psutil
import torch

from hf_cflat.continual.hardware import get_cores_per_rank
from hf_cflat.distributed import has_process_group


@contextmanager
def manage_rank() -> Iterator[None]:
    """Give this rank its share of the cores, and destroy the process group when the block succeeds."""
    if _has_launcher_thread_limit():
        torch.set_num_threads(get_cores_per_rank())
    yield
    if has_process_group():
        # At the interpreter's exit, the teardown can abort a run that has succeeded.
        gc.collect()  # A finished trainer still references the group.
        torch.distributed.destroy_process_group()


def _has_launcher_thread_limit() -> bool:
    """Return whether OMP_NUM_THREADS=1 is the default of a launcher, and not the user's choice."""
    is_launched = "ACCELERATE_MIXED_PRECISION" in os.environ or "TORCHELASTIC_RUN_ID" in os.environ
    if is_launched and os.environ.get("OMP_NUM_THREADS") == "1":
        with suppress(psutil.Error):
            launcher = psutil.Process(os.getppid())
            # `environ` is the environment at the launcher's start, before it set the variable.
            has_flag = any(arg.replace("-", "_").startswith("__num_cpu_threads") for arg in launcher.cmdline())
            return "OMP_NUM_THREADS" not in launcher.environ() and not has_flag
    return False
