"""Suppressing transformers' warnings and progress bars."""

from collections.abc import Iterator
from contextlib import contextmanager

from transformers import logging


@contextmanager
def suppress_transformers_logging() -> Iterator[None]:
    """Hide the progress bars for reading and writing weights, and the warning about a head that is replaced."""
    previous_verbosity = logging.get_verbosity()
    logging.set_verbosity_error()
    previous_hook = logging.set_tqdm_hook(lambda bar, args, options: bar(*args, **{**options, "disable": True}))
    try:
        yield
    finally:
        logging.set_tqdm_hook(previous_hook)
        logging.set_verbosity(previous_verbosity)
