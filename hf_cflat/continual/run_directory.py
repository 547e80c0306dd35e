"""The output directory of a run: its layout, its lock, and how far the run has come."""

import os
import shutil
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple
from uuid import uuid4

from accelerate.utils import gather_object
from filelock import FileLock, Timeout

from hf_cflat.atomic import delete_atomically
from hf_cflat.continual.saved_task import EXEMPLARS_DIRECTORY_NAME
from hf_cflat.continual.trained_images import HASHES_DIRECTORY_NAME
from hf_cflat.distributed import is_main_process, propagate_rank_errors
from hf_cflat.errors import InputError, wrap_errors
from hf_cflat.formats.manifests import RUN_NAME, RunManifest
from hf_cflat.formats.results import RESULTS_NAME
from hf_cflat.serialization import write_json
from hf_cflat.trainer.resumable import STAGING_NAME

SHARED_DISK_TIMEOUT_SECONDS = 10
_OUTPUT_PATTERNS = ("task-*", "training/task-*/checkpoint-*", "checkpoint-*", RESULTS_NAME, "config.json")


class RunStatus(NamedTuple):
    """What a run directory holds.

    Args:
        manifest: Its run.json, or None if no run has saved a task or a checkpoint.
        task_indices: The indices of its task directories, in ascending order.
    """

    manifest: RunManifest | None
    task_indices: list[int]


@dataclass(frozen=True)
class RunDirectory:
    """The files of a run.

    Args:
        path: The run's `output_dir`.
    """

    path: Path

    def get_task_directory(self, index: int) -> Path:
        """Return the directory of a finished task.

        Args:
            index: The task, counted from 0.
        """
        return self.path / f"task-{index}"

    def get_failed_directory(self, index: int) -> Path:
        """Return the directory of a task that has exceeded its `max_accuracy_drop`. It is not one of the run's tasks.

        Args:
            index: The task, counted from 0.
        """
        return self.path / f"failed-task-{index}"

    def get_label_issues_path(self, index: int) -> Path:
        """Return the file that lists a task's probably mislabeled images.

        Args:
            index: The task, counted from 0.
        """
        return self.path / "label_issues" / f"task-{index}.json"

    def get_training_directory(self, index: int) -> Path:
        """Return the Trainer's own output directory for a task.

        Args:
            index: The task, counted from 0.
        """
        return self.path / "training" / f"task-{index}"

    def list_task_directories(self) -> list[Path]:
        """Return every task directory in order, whichever run saved it."""
        return [self.get_task_directory(index) for index in _list_task_indices(self.path)]

    def has_checkpoint_after(self, index: int) -> bool:
        """Return whether a later task has a checkpoint, from which a new run must not resume.

        Args:
            index: A task, counted from 0.
        """
        later_indices = [other for other in _list_task_indices(self.path / "training") if other > index]
        return any(any(self.get_training_directory(other).glob("checkpoint-*")) for other in later_indices)

    def read_status(self) -> RunStatus:
        """Return what the directory holds, and raise `InputError` if that is another program's output."""
        if self.path.is_file():
            raise InputError(f"output_dir={self.path} is a file. Give a directory.")
        output = next((path for pattern in _OUTPUT_PATTERNS for path in self.path.glob(pattern)), None)
        manifest_path = self.path / RUN_NAME
        has_manifest = manifest_path.is_file() and b'"format_version"' in manifest_path.read_bytes()
        if not has_manifest and (output or manifest_path.exists()):
            name = (output or manifest_path).name
            raise InputError(f"{self.path} already holds {name}, from another program. Choose another output_dir.")
        return RunStatus(RunManifest.read(manifest_path) if output else None, _list_task_indices(self.path))

    @contextmanager
    def acquire_lock(
        self, manifest: RunManifest, expected_status: RunStatus, replaced_paths: Sequence[Path] = ()
    ) -> Iterator[None]:
        """Create the directory, hold it exclusively, and write its run.json. Every rank must call this.

        Args:
            manifest: The content of run.json.
            expected_status: What `read_status` returned when the run was planned.
            replaced_paths: The output of an earlier run, which is deleted once the lock is held.
        """
        with ExitStack() as stack:
            fix = "Choose another output_dir."
            with propagate_rank_errors(), wrap_errors(f"Cannot write to {self.path}", fix, OSError):
                if is_main_process():
                    self.path.mkdir(parents=True, exist_ok=True)
                    stack.enter_context(self._hold_lock_file(expected_status))
                    for path in replaced_paths:
                        delete_atomically(path)
                    write_json(self.path / RUN_NAME, manifest.model_dump(mode="json"))
            self._check_shared()
            yield

    @contextmanager
    def _hold_lock_file(self, expected_status: RunStatus) -> Iterator[None]:
        with suppress(Timeout), FileLock(self.path / ".lock", blocking=False):
            if self.read_status() == expected_status:  # Another run may have ended since this one was planned.
                yield
                return
        raise InputError(f"Another run is using {self.path} now. Wait, or choose another output_dir.")

    def _check_shared(self) -> None:
        """Only the first rank saves, and every rank reads those saves to resume."""
        probe = self.path / gather_object([f".probe-{uuid4().hex}"])[0]
        deadline = time.monotonic() + SHARED_DISK_TIMEOUT_SECONDS
        try:
            with propagate_rank_errors():
                if is_main_process():
                    probe.touch()
            with propagate_rank_errors():
                while not _exists_after_listing(probe.absolute()):
                    if time.monotonic() > deadline:
                        raise InputError(f"The machines do not share {self.path}. Put output_dir on a shared disk.")
                    time.sleep(0.1)
        finally:
            probe.unlink(missing_ok=True)

    def delete_models(self) -> None:
        """Delete the saved tasks, their exemplars and the checkpoints. The results and any logs stay."""
        for index in _list_task_indices(self.path / "training"):
            self.delete_checkpoints(index)
        for directory in self.list_task_directories():
            shutil.rmtree(directory)
        for name in (EXEMPLARS_DIRECTORY_NAME, HASHES_DIRECTORY_NAME):
            shutil.rmtree(self.path / name, ignore_errors=True)

    def delete_checkpoints(self, index: int) -> None:
        """Delete a task's checkpoints and caches.

        Args:
            index: The task, counted from 0.
        """
        training_directory = self.get_training_directory(index)
        # A killed run of format version 2 or 3 may have left resized training images in .small-copies.
        for pattern in ("checkpoint-*", STAGING_NAME, ".small-copies"):
            for directory in list(training_directory.glob(pattern)):
                shutil.rmtree(directory)
        for directory in (training_directory, training_directory.parent):
            with suppress(OSError):  # Both stay if a logger has written there.
                directory.rmdir()


def _list_task_indices(directory: Path) -> list[int]:
    suffixes = [path.name.removeprefix("task-") for path in directory.glob("task-*") if path.is_dir()]
    return sorted(int(suffix) for suffix in suffixes if suffix.isdecimal())


def _exists_after_listing(path: Path) -> bool:
    """NFS caches a failed lookup for up to a minute, but revalidates it when the parent is listed."""
    for parent in reversed(path.parents):
        with suppress(OSError):
            os.listdir(parent)  # noqa: PTH208
    return path.exists()
