"""The package's exceptions. Each message is one line that names the cause and the fix."""

import signal
from collections.abc import Iterator
from contextlib import contextmanager

from hf_cflat.error_causes import describe_error


class InputError(ValueError):
    """The settings, data, model or files are invalid."""


class SaveError(RuntimeError):
    """A save or an upload has failed. Earlier ones are intact."""


class RegressionError(RuntimeError):
    """The old classes have lost more than `max_accuracy_drop`. The task is saved as failed, and nothing is pushed."""


class Interrupted(KeyboardInterrupt):
    """SIGTERM or SIGINT has stopped a run. No training has been lost.

    Args:
        signal_number: The signal that was received.
    """

    def __init__(self, signal_number: int) -> None:
        super().__init__(f"Stopped by {signal.Signals(signal_number).name}. All training is saved.")
        self.signal_number = signal_number


@contextmanager
def wrap_errors(
    context: str, fix: str, *error_types: type[Exception], raises: type[Exception] = InputError
) -> Iterator[None]:
    """Convert a library's exceptions into one of ours that states their cause in one line.

    Args:
        context: The operation that failed, which starts the message.
        fix: The sentence that ends the message.
        error_types: The exceptions to convert. Our own pass through unchanged.
        raises: The exception to raise in their place.
    """
    try:
        yield
    except (InputError, SaveError):
        raise
    except error_types as error:
        raise raises(f"{context}: {describe_error(error)}. {fix}") from error


@contextmanager
def add_error_context(context: str) -> Iterator[None]:
    """Prefix the message of any `InputError` that the block raises.

    Args:
        context: The prefix, such as a file name and line number.
    """
    try:
        yield
    except InputError as error:
        raise InputError(f"{context}: {error}") from None
