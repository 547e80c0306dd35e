"""Uploading tasks in the background, with a timeout.

Uploads run in a child process. A stalled thread cannot be canceled, and the interpreter would wait at exit for the
threads of huggingface_hub's executors.
"""

import logging
import os
import pickle
import subprocess
import sys
import threading
import time
from collections import deque
from contextlib import suppress
from dataclasses import replace

from huggingface_hub import HfApi, get_token

from hf_cflat.errors import SaveError
from hf_cflat.hub.repository import RETRY_ADVICE, HubRepo
from hf_cflat.hub.task_upload import TaskUpload

logger = logging.getLogger("hf_cflat")

BASE_TIMEOUT_SECONDS = 60.0
"""The timeout of a task of size zero."""
BACKGROUND_BYTES_PER_SECOND = 1_000_000
"""The slowest transfer that a run waits for. Its accelerators are idle meanwhile."""
FOREGROUND_BYTES_PER_SECOND = 50_000
"""The slowest transfer that an explicit push waits for."""


class UploadQueue:
    """Pushes tasks in order. A failure pauses the queue, and the next `submit` retries the failed task.

    Args:
        repo: The result of `HubRepo.create`.
        is_foreground: Whether the caller only waits for the uploads. It selects the longer timeout, and progress bars.

    Attributes:
        error: The failure that has paused the queue, or None.
    """

    def __init__(self, repo: HubRepo, is_foreground: bool = False) -> None:
        self.error: Exception | None = None
        self._repo = replace(repo, token=repo.token or get_token())
        self._is_foreground = is_foreground
        self._pending: deque[TaskUpload] = deque()
        self._lock = threading.Lock()
        self._is_idle = threading.Event()
        self._is_idle.set()
        self._is_closed = False
        self._process: subprocess.Popen[bytes] | None = None

    def submit(self, upload: TaskUpload) -> None:
        """Queue a task and return at once.

        Args:
            upload: The task. Its files must remain on disk until the queue is idle.
        """
        with self._lock:
            self._pending.append(upload)
            if self._is_idle.is_set():
                self.error = None
                threading.Thread(target=self._push_pending_tasks, daemon=True).start()
                self._is_idle.clear()

    def wait(self, timeout: float | None = None) -> bool:
        """Return whether the queue has become empty or paused within `timeout`.

        Args:
            timeout: The longest wait in seconds. Without one, the uploads' own timeouts limit it.
        """
        return self._is_idle.wait(timeout)

    def close(self) -> None:
        """End the upload process, cancelling any upload in progress. The repository keeps its complete commits."""
        with self._lock:
            self._is_closed = True
            if self._process:
                self._process.kill()
        self.wait()
        self._discard_process()

    def _push_pending_tasks(self) -> None:
        while True:
            reply = self._push(self._pending[0])
            with self._lock:
                if isinstance(reply, Exception):
                    self.error = reply
                else:
                    self._pending.popleft()
                if reply and not self._is_closed:
                    logger.log(logging.WARNING if self.error else logging.INFO, str(reply))
                if self.error or self._is_closed or not self._pending:
                    self._is_idle.set()
                    return

    def _push(self, upload: TaskUpload) -> str | Exception | None:
        """Return the result of `HubRepo.push` in the upload process, or the exception that it has raised."""
        bytes_per_second = FOREGROUND_BYTES_PER_SECOND if self._is_foreground else BACKGROUND_BYTES_PER_SECOND
        timeout, started_at = BASE_TIMEOUT_SECONDS, time.monotonic()
        try:
            timeout += upload.count_bytes() / bytes_per_second
            return self._call_process(upload, timeout)
        except Exception as error:  # An uncaught one would end the thread, and `wait` would never return.
            self._discard_process()
            has_timed_out = time.monotonic() - started_at >= timeout
            cause = f"timed out after {timeout:.0f} seconds" if has_timed_out else f"process failed ({error})"
            return SaveError(f"Cannot push {upload.tag} to {self._repo.repo_id}: the upload {cause}. {RETRY_ADVICE}")

    def _call_process(self, upload: TaskUpload, timeout: float) -> str | Exception | None:
        with self._lock:
            if self._is_closed:
                raise EOFError
            process = self._process = self._process or self._start_process()
        assert process.stdin and process.stdout
        timer = threading.Timer(timeout, process.kill)
        timer.daemon = True
        timer.start()
        try:
            pickle.dump((self._repo, upload), process.stdin)
            process.stdin.flush()
            return pickle.load(process.stdout)
        finally:
            timer.cancel()

    def _start_process(self) -> subprocess.Popen[bytes]:
        # This process may have changed these settings since its start. It has already reached the Hub.
        environment = os.environ | {
            "PYTHONPATH": os.pathsep.join(path or os.curdir for path in sys.path),
            "HF_ENDPOINT": HfApi().endpoint,
            "HF_HUB_OFFLINE": "0",
        }
        if not self._is_foreground:
            environment["HF_HUB_DISABLE_PROGRESS_BARS"] = "1"
        command = [sys.executable, "-P", "-m", "hf_cflat.hub.worker"]
        # In its own session, the process does not receive the terminal's SIGINT.
        return subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=environment, start_new_session=True
        )

    def _discard_process(self) -> None:
        with self._lock:
            process, self._process = self._process, None
        if process:
            with suppress(BrokenPipeError), process:
                process.kill()
