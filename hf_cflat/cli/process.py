"""Process-wide settings, which a command may change and a library may not."""

import ctypes
import gc
import logging
import os
import platform
import sys
from importlib import import_module
from types import ModuleType

from tqdm import tqdm

_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4


class _TqdmHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        tqdm.write(self.format(record), sys.stderr)


def configure_logging() -> None:
    """Write the package's log above the progress bar. Ranks other than the first write only errors."""
    logger = logging.getLogger("hf_cflat")
    logger.handlers = [_TqdmHandler()]
    logger.setLevel(logging.INFO if os.environ.get("RANK", "0") == "0" else logging.ERROR)


def import_and_freeze_gc(name: str) -> ModuleType:
    """Import a module, and exclude all existing objects from garbage collection.

    The libraries create about a million permanent objects. Traversing them slows the imports and every task.

    Args:
        name: The module's absolute name.
    """
    if name not in sys.modules:
        gc.disable()
        import_module(name)
        gc.freeze()
        gc.enable()
    return sys.modules[name]


def disable_heap_trimming() -> None:
    """Stop glibc from returning a step's activations to the system, which costs the next step its page faults."""
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_TRIM_THRESHOLD, 2**31 - 1)
        libc.mallopt(_M_MMAP_MAX, 0)
