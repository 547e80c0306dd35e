"""The workers that decode and hash a run's images."""

import gc
import multiprocessing
import multiprocessing.util
import os
import sys
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Executor, Future, ProcessPoolExecutor, ThreadPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from itertools import starmap
from typing import Self, TypeVar

import torch
from transformers import TrainingArguments

from hf_cflat.continual.hardware import get_default_worker_count
from hf_cflat.trainer.signals import ignore_signals_in_worker
from hf_cflat.validation import check_choice

DEFAULT_PREFETCH_FACTOR = 2

Result = TypeVar("Result")


class DecoderPool:
    """`dataloader_num_workers` forked processes, or as many threads without `fork`. They start with the first job.

    A process that `spawn` or `forkserver` starts would import torch again, and would rerun a script that has no
    `__main__` guard.

    Args:
        args: The source of the `dataloader_*` settings, which may be unset.
    """

    def __init__(self, args: TrainingArguments) -> None:
        worker_count = args.dataloader_num_workers
        if worker_count is None:
            worker_count = get_default_worker_count(args.use_cpu)
        self._max_pending_count = worker_count * (args.dataloader_prefetch_factor or DEFAULT_PREFETCH_FACTOR)
        self._executor: Executor | None = None
        if worker_count and _get_start_method(args) == "fork":
            multiprocessing.util.get_temp_dir()  # The workers inherit it. A killed one could not delete its own.
            self._executor = ProcessPoolExecutor(worker_count, multiprocessing.get_context("fork"), _initialize_worker)
        elif worker_count:
            self._executor = ThreadPoolExecutor(worker_count)

    def map(self, function: Callable[..., Result], jobs: Iterable[tuple]) -> Iterator[Result]:
        """Yield the result of each job in order, and keep a bounded number of later jobs running.

        Args:
            function: A picklable, thread-safe function that uses no global random generator.
            jobs: The arguments of each call.
        """
        if self._executor is None:
            yield from starmap(function, jobs)
            return
        pending: deque[Future[Result]] = deque()
        try:
            for job in jobs:
                pending.append(self._executor.submit(function, *job))
                if len(pending) > self._max_pending_count:
                    yield pending.popleft().result()
            while pending:
                yield pending.popleft().result()
        except BrokenProcessPool as error:
            raise BrokenProcessPool(
                "A worker that decodes images has died, possibly for lack of memory. "
                "Lower dataloader_num_workers, and run the command again."
            ) from error

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        """End the workers. After an error or a signal, kill the processes, whose jobs can take many seconds."""
        if self._executor is None:
            return
        # Python has no public access to them before 3.14. They ignore SIGINT, and the interpreter's exit joins them.
        processes = list(getattr(self._executor, "_processes", {}).values())
        try:
            if error_type is None:
                self._executor.shutdown(cancel_futures=True)
        finally:
            for process in processes:
                process.kill()
            self._executor.shutdown(cancel_futures=True)


def _initialize_worker() -> None:
    gc.freeze()  # A forked process cannot free the parent's CUDA objects.
    torch.set_num_threads(1)
    ignore_signals_in_worker(0)
    threading.Thread(target=_exit_with_parent, daemon=True).start()


def _exit_with_parent() -> None:
    """An orphan would wait for jobs forever, and keep any lock that it has inherited."""
    parent = multiprocessing.parent_process()
    assert parent is not None
    parent.join()
    os._exit(0)


def _get_start_method(args: TrainingArguments) -> str:
    """Return the start method that the user has chosen. The default is `fork` on Linux, as before Python 3.14."""
    chosen_method = args.dataloader_multiprocessing_context or multiprocessing.get_start_method(allow_none=True)
    start_method = chosen_method or ("fork" if sys.platform == "linux" else "spawn")
    check_choice("dataloader_multiprocessing_context", start_method, multiprocessing.get_all_start_methods())
    return start_method
