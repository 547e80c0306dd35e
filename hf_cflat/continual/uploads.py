"""Pushing saved tasks to the Hub from the main process, while the other ranks stay synchronized."""

import json
import logging
import shlex
from collections.abc import Sequence
from pathlib import Path
from typing import Self

from transformers.utils import CONFIG_NAME

from hf_cflat.continual.results import build_results
from hf_cflat.continual.saved_task import SavedTask, get_hub_id, serialize_learner
from hf_cflat.distributed import all_reduce_max, is_main_process, propagate_rank_errors
from hf_cflat.errors import InputError, SaveError
from hf_cflat.formats.migrations import is_missing_in_format_v1
from hf_cflat.formats.results import LEARNER_NAME, TaskRecord
from hf_cflat.hub import HubRepo, TaskUpload, UploadQueue
from hf_cflat.models.classifier import MODEL_TYPE
from hf_cflat.serialization import check_readable
from hf_cflat.trainer.signals import raise_if_stop_requested

logger = logging.getLogger("hf_cflat")

_POLL_SECONDS = 0.5


class TaskUploader:
    """A context manager for the uploads of one run. Every rank must enter it and call its methods.

    Entering creates the repository and verifies write access. Leaving cancels any upload in progress.

    Args:
        repo: The destination. With None, every method does nothing.
        base_model: The run's `model_name_or_path`. If it is a directory, the card inherits the license in its card.
        is_foreground: As in `UploadQueue`.
    """

    def __init__(self, repo: HubRepo | None, base_model: str | None = None, is_foreground: bool = False) -> None:
        self._repo = repo
        self._base_model = base_model
        self._is_foreground = is_foreground
        self._queue: UploadQueue | None = None
        self._submitted: list[Path] = []

    def __enter__(self) -> Self:
        if self._repo:
            with propagate_rank_errors():
                if is_main_process():
                    self._queue = UploadQueue(self._repo.create(), self._is_foreground)
        return self

    def __exit__(self, *exception_info: object) -> None:
        if self._queue:
            self._queue.close()

    def submit(self, directories: Sequence[Path]) -> None:
        """Queue the tasks that are not queued yet, and return without waiting for the Hub.

        Args:
            directories: Task directories, in task order.

        Raises:
            InputError: If a task's files are missing or corrupt.
        """
        if self._repo is None:
            return
        with propagate_rank_errors():
            for directory in directories:
                if self._queue and directory not in self._submitted:
                    self._queue.submit(prepare_upload(SavedTask.read(directory), self._base_model))
                    self._submitted.append(directory)

    def wait(self) -> None:
        """Wait until all tasks are uploaded, or one has failed or timed out.

        Raises:
            SaveError: On all ranks, if a task is not on the Hub. In the foreground, the upload's own error is raised.
        """
        if self._repo is None:
            return
        if self._queue and not self._queue.wait(0):
            logger.info(f"Uploading to {self._repo.repo_id}.")
        # Polling keeps each collective operation short, and lets a signal stop all ranks.
        while all_reduce_max(int(self._queue is not None and not self._queue.wait(_POLL_SECONDS)))[0]:
            raise_if_stop_requested()
        with propagate_rank_errors():
            error = self._queue.error if self._queue else None
            if error and self._is_foreground:
                raise error
            if error:
                command = _format_push_command(self._repo, self._submitted[-1].parent)
                raise SaveError(
                    f"All tasks are saved on disk, but not all are on the Hub. {error} To push later, run `{command}`."
                )


def check_repository(repo: HubRepo | None, history: Sequence[TaskRecord], more_to_come: bool) -> None:
    """Call `HubRepo.check` in the main process. This changes nothing, and is not a collective operation.

    Args:
        repo: The destination, or None.
        history: The records of the tasks that are already learned.
        more_to_come: Whether more tasks will follow.
    """
    if repo and is_main_process():
        repo.check(history, more_to_come)


def push_tasks(repo: HubRepo, directories: Sequence[Path], base_model: str | None = None) -> None:
    """Upload saved tasks and wait for them. Every rank must call this.

    Args:
        repo: The destination.
        directories: Task directories, in task order. Only the main process reads them.
        base_model: As in `TaskUploader`.

    Raises:
        InputError: If the repository cannot take the tasks, or their files are missing or corrupt.
        SaveError: If an upload fails or times out.
    """
    with propagate_rank_errors():
        if is_main_process():
            task = SavedTask.read(directories[-1])
            task.check_not_failed()
            repo.check(task.history, more_to_come=False)
    with TaskUploader(repo, base_model, is_foreground=True) as uploader:
        uploader.submit(directories)
        uploader.wait()


def prepare_upload(task: SavedTask, base_model: str | None = None) -> TaskUpload:
    """Verify a task's files, and list those that may be uploaded. No other file in its directory is.

    Args:
        task: The saved task.
        base_model: As in `TaskUploader`.

    Raises:
        InputError: If a file is missing, corrupt or a symbolic link.
    """
    paths = {name: task.get_file_path(name).absolute() for name in task.list_files(with_images=True)}
    for path in paths.values():
        if path.is_symlink():
            raise InputError(f"{path} is a symbolic link, which may lead outside the task. Replace it with the file.")
    exemplar_paths = {name: paths.pop(name) for name in task.method.image_files}
    for name in task.method.files:
        if is_missing_in_format_v1(paths[name]):
            del paths[name]
    for path in [*paths.values(), *filter(Path.is_file, exemplar_paths.values())]:
        check_readable(path)
        task.verify([path.name])
    task.check_labels()
    is_local_base_model = base_model is not None and Path(base_model).expanduser().is_dir()
    return TaskUpload(
        # learner.json is serialized again, because format version 1 stored local paths in it.
        files={**paths, LEARNER_NAME: serialize_learner(task.settings, task.history, task.checksums)},
        exemplar_files=exemplar_paths,
        settings=task.settings,
        history=task.history,
        results=build_results(task.history, task.settings, task.class_names),
        base_model_id=get_hub_id(task.settings["model_name_or_path"]),
        base_model_directory=Path(str(base_model)).expanduser().absolute() if is_local_base_model else None,
        exemplars_have_metadata=not task.checksums,  # Format version 3 added checksums and removed the metadata.
        is_transformers_native=not json.loads(paths[CONFIG_NAME].read_bytes())["model_type"].startswith(MODEL_TYPE),
    )


def _format_push_command(repo: HubRepo, output_directory: Path) -> str:
    arguments = ["hf-cflat", "push", str(output_directory), "--hub_model_id", repo.repo_id]
    if not repo.private:
        arguments += ["--hub_private_repo", "false"]
    if repo.include_exemplars is not None:
        arguments += ["--hub_include_exemplars", str(repo.include_exemplars).lower()]
    return shlex.join(arguments)
