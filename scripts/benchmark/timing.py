"""Interleaved timing. Each participant has a process, and they run in turns, so that other load slows all equally."""

import gc
import multiprocessing
import multiprocessing.forkserver
import random
import statistics
import time
import traceback
from collections.abc import Callable, Mapping, Sequence
from contextlib import redirect_stdout, suppress
from dataclasses import dataclass, field
from multiprocessing.connection import Connection, wait

import torch

from hf_cflat.cli.process import disable_heap_trimming

_PRELOADED_MODULES = [
    "hf_cflat.continual",
    *(f"transformers.models.{name}.modeling_{name}" for name in ("dinov2", "resnet", "timm_wrapper")),
]
_EXIT_TIMEOUT_SECONDS = 5


def get_time() -> float:
    """Return the time in seconds, after the accelerator has finished its queued kernels."""
    if torch.accelerator.is_available():
        torch.accelerator.synchronize()
    return time.perf_counter()


def measure_seconds(function: Callable[[], object]) -> float:
    """Return the duration of one call.

    Args:
        function: The function to call.
    """
    start_time = get_time()
    function()
    return get_time() - start_time


def format_ratio(numerators: Sequence[float], denominators: Sequence[float]) -> str:
    """Return the ratio of the sums, and in brackets the quartiles of the ratios of single turns.

    Args:
        numerators: A value for each turn. There must be two turns or more.
        denominators: A value for each turn.
    """
    ratios = [numerator / denominator for numerator, denominator in zip(numerators, denominators, strict=True)]
    lower, _, upper = statistics.quantiles(ratios, method="inclusive")
    return f"{sum(numerators) / sum(denominators):.2f} ({lower:.2f}-{upper:.2f})"


def format_error(error: BaseException) -> str:
    """Return an exception's type and the first line of its message.

    Args:
        error: The exception.
    """
    return f"{type(error).__name__}: {next(iter(str(error).splitlines()), '')}"


class RoundRobinTimer:
    """Times a participant's turns, and blocks it between them.

    Args:
        connection: The pipe to the coordinating process.
    """

    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._start_time: float | None = None

    def wait_for_turn(self, unit_count: int = 1) -> None:
        """End the current turn, if there is one, and block until the next.

        Args:
            unit_count: The steps or other units of work in the turn that ends.
        """
        end_time = get_time()
        self._connection.send(None if self._start_time is None else (end_time - self._start_time) / unit_count)
        self._connection.recv()
        self._start_time = get_time()


Participant = Callable[[RoundRobinTimer], float | None]
"""Calls `wait_for_turn` once before its first turn and once after each, and may return a number."""


@dataclass
class Result:
    """The outcome of one participant.

    Args:
        seconds: The duration of a unit of work, in each turn.
        return_value: The participant's return value.
        error: The cause of its failure, or None.
    """

    seconds: list[float] = field(default_factory=list)
    return_value: float | None = None
    error: str | None = None


def start_fork_server() -> None:
    """Start the process from which participants are forked. It does their imports once, in the background."""
    multiprocessing.set_forkserver_preload(_PRELOADED_MODULES)
    multiprocessing.forkserver.ensure_running()


def run_interleaved(participants: Mapping[str, Participant], turn_count: int, timeout: float) -> dict[str, Result]:
    """Start all participants in parallel, then run their turns one at a time, in an order shuffled for each round.

    Args:
        participants: Picklable participants, by name. One that fails is dropped, and the others continue.
        turn_count: The number of turns of each.
        timeout: The longest that start-up or a turn may take, in seconds.

    Returns:
        The result of each participant, by name.
    """
    start_fork_server()
    processes: list[_ParticipantProcess] = []
    try:
        processes.extend(_ParticipantProcess(participant, timeout) for participant in participants.values())
        for process in processes:
            process.receive()
        for turn_index in range(turn_count):
            for process in random.Random(turn_index).sample(processes, len(processes)):
                process.resume()
                seconds = process.receive()
                if seconds is not None:
                    process.result.seconds.append(seconds)
        for process in processes:
            process.resume()
        for process in processes:
            process.result.return_value = process.receive()
    finally:
        for process in processes:
            process.stop()
    return {name: process.result for name, process in zip(participants, processes, strict=True)}


def raise_on_failure(results: Mapping[str, Result]) -> list[Result]:
    """Return the results in order, or raise `RuntimeError` if a participant has failed.

    Args:
        results: The return value of `run_interleaved`.
    """
    for name, result in results.items():
        if result.error:
            raise RuntimeError(f"{name}: {result.error}")
    return list(results.values())


class _ParticipantProcess:
    def __init__(self, participant: Participant, timeout: float) -> None:
        context = multiprocessing.get_context("forkserver")
        self.result = Result()
        self._timeout = timeout
        self._connection, child_connection = context.Pipe()
        self._process = context.Process(target=_run_participant, args=(participant, child_connection))
        self._process.start()
        child_connection.close()
        self._deadline = time.monotonic() + timeout

    def resume(self) -> None:
        self._deadline = time.monotonic() + self._timeout
        with suppress(OSError):  # `receive` reports a process that has exited.
            self._connection.send(None)

    def receive(self) -> float | None:
        """Return the participant's next number. A failure sets `result.error` and ends the process."""
        if self.result.error:
            return None
        is_ready = wait([self._connection, self._process.sentinel], max(self._deadline - time.monotonic(), 0))
        message = "The process exited" if is_ready else f"No response in {self._timeout:g} s"
        with suppress(EOFError, OSError):
            if self._connection.poll():
                message = self._connection.recv()
        if not isinstance(message, str):
            return message
        self.result.error = message
        self._process.kill()
        return None

    def stop(self) -> None:
        self._connection.close()
        self._process.join(_EXIT_TIMEOUT_SECONDS)
        self._process.kill()
        self._process.join()


def _run_participant(participant: Participant, connection: Connection) -> None:
    disable_heap_trimming()  # For every participant, or the allocator would add noise to the comparison.
    gc.freeze()
    # Data loaders get the platform's default start method, as in a user's script.
    multiprocessing.set_start_method(multiprocessing.get_all_start_methods()[0], force=True)
    try:
        with redirect_stdout(None):
            connection.send(participant(RoundRobinTimer(connection)))
    except Exception as error:
        traceback.print_exc()
        connection.send(format_error(error))
