"""Handling of SIGTERM and SIGINT: stop at once, unless there is unsaved training."""

import multiprocessing
import os
import signal
import socket
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from types import FrameType

from hf_cflat.distributed import all_reduce_max, is_distributed
from hf_cflat.errors import Interrupted

SIGINT_DEBOUNCE_SECONDS = 1.0
"""A launcher forwards a SIGINT that its workers have already received from the terminal."""
STOP_TIMEOUT_SECONDS = 10.0
"""The time after a signal at which the watchdog ends a process that has no unsaved training."""

_DEFAULT_HANDLERS = {signal.SIGINT: signal.default_int_handler, signal.SIGTERM: signal.SIG_DFL}


class StopRequest:
    """The signal handler. It raises `Interrupted`, or only records the signal if that is deferred or there are ranks.

    Attributes:
        signal_number: The first signal received, or 0.
        is_deferred: Whether a `defer_signals` block is active.
    """

    def __init__(self) -> None:
        self.signal_number = 0
        self.is_deferred = False
        self._received_at = 0.0

    def __call__(self, signal_number: int, frame: FrameType | None) -> None:
        if self.signal_number:
            if signal_number == signal.SIGINT and time.monotonic() - self._received_at > SIGINT_DEBOUNCE_SECONDS:
                raise KeyboardInterrupt
            return
        self.signal_number, self._received_at = signal_number, time.monotonic()
        if self.is_deferred:
            _write_to_stderr("Stopping after the next save. Press Ctrl-C again to stop without it.")
        elif not is_distributed():
            raise Interrupted(signal_number)


@contextmanager
def stop_on_signals() -> Iterator[StopRequest]:
    """Turn SIGTERM and SIGINT into `Interrupted`. Handlers that the program has installed stay. Blocks may nest.

    One process raises at once. Several ranks raise together, in the next `raise_if_stop_requested`. If that takes
    `STOP_TIMEOUT_SECONDS`, as in a long native call, a watchdog thread ends the process with status 128 + signal.

    Yields:
        The handler.
    """
    request = _find_stop_request()
    if request is not None:
        yield request
        return
    request = StopRequest()
    with ExitStack() as stack:
        if threading.current_thread() is threading.main_thread():
            stack.enter_context(_run_watchdog(request))
            for signal_number, default_handler in _DEFAULT_HANDLERS.items():
                if signal.getsignal(signal_number) == default_handler:
                    stack.callback(signal.signal, signal_number, default_handler)
                    signal.signal(signal_number, request)
        yield request
    _raise_on_all_ranks(request.signal_number)


@contextmanager
def defer_signals() -> Iterator[StopRequest]:
    """Delay `Interrupted` until the end of the outermost such block. Every rank must enter it.

    A second SIGINT raises `KeyboardInterrupt` at once.

    Yields:
        The handler, whose `signal_number` tells whether a signal is pending.
    """
    with stop_on_signals() as request:
        was_deferred, request.is_deferred = request.is_deferred, True
        try:
            yield request
        finally:
            request.is_deferred = was_deferred
        raise_if_stop_requested()


def raise_if_stop_requested() -> None:
    """Raise `Interrupted` on all ranks if any has a signal that is not deferred. Every rank must call this."""
    request = _find_stop_request()
    _raise_on_all_ranks(request.signal_number if request and not request.is_deferred else 0)


def ignore_signals_in_worker(worker_id: int, worker_init_fn: Callable[[int], None] | None = None) -> None:
    """A `worker_init_fn`. Terminals and schedulers signal every process, but the last step needs its workers.

    Args:
        worker_id: The index of the data loader's worker.
        worker_init_fn: The loader's own function, which is called afterwards.
    """
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.set_wakeup_fd(-1)  # A forked worker shares the socket of the parent's watchdog.
    if hasattr(signal, "sigwaitinfo"):
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
        threading.Thread(target=_exit_on_sigterm_from_parent, daemon=True).start()
    if worker_init_fn:
        worker_init_fn(worker_id)


def _exit_on_sigterm_from_parent() -> None:
    parent = multiprocessing.parent_process()
    while parent and signal.sigwaitinfo([signal.SIGTERM]).si_pid != parent.pid:
        pass
    os._exit(0)


def _find_stop_request() -> StopRequest | None:
    handlers = map(signal.getsignal, _DEFAULT_HANDLERS)
    return next((handler for handler in handlers if isinstance(handler, StopRequest)), None)


def _raise_on_all_ranks(signal_number: int) -> None:
    (signal_number,) = all_reduce_max(signal_number)
    if signal_number:
        raise Interrupted(signal_number)


def _write_to_stderr(message: str) -> None:
    # The signal may have interrupted a print, or ended the reader of the pipe.
    with suppress(OSError):
        os.write(2, f"\n{message}\n".encode())


@contextmanager
def _run_watchdog(request: StopRequest) -> Iterator[None]:
    """Python runs no handler during a native call, but it writes the signal's number to the wakeup socket at once."""
    reader, writer = socket.socketpair()
    writer.setblocking(False)
    finished = threading.Event()

    def watch_signals() -> None:
        while signal_number := reader.recv(1)[0]:
            # In one process SIGINT must not kill the interpreter, which may be interactive.
            is_fatal = signal_number == signal.SIGTERM or is_distributed()
            if not is_fatal or not isinstance(signal.getsignal(signal_number), StopRequest):
                continue
            while not finished.wait(STOP_TIMEOUT_SECONDS):
                if not request.is_deferred:
                    _write_to_stderr(f"{Interrupted(signal_number)} Run the same command again to continue.")
                    os._exit(128 + signal_number)

    thread = threading.Thread(target=watch_signals, daemon=True)
    thread.start()
    previous_descriptor = signal.set_wakeup_fd(writer.fileno(), warn_on_full_buffer=False)
    if previous_descriptor != -1:  # An event loop receives its signals through it.
        signal.set_wakeup_fd(previous_descriptor)
    try:
        yield
    finally:
        signal.set_wakeup_fd(previous_descriptor)
        finished.set()
        with reader, writer:
            writer.send(b"\0")
            thread.join()
