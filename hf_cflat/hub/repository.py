"""A model repository on the Hub that holds tasks, each as one commit with one tag."""

import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field, replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple, Self, TypeVar

from huggingface_hub import CommitOperationAdd, CommitOperationDelete, HfApi
from huggingface_hub.errors import RepositoryNotFoundError, RevisionNotFoundError

from hf_cflat.errors import InputError, SaveError, wrap_errors
from hf_cflat.formats.base import parse_model
from hf_cflat.formats.results import LEARNER_NAME, TaskRecord
from hf_cflat.hub.base_model import read_base_license
from hf_cflat.hub.card_merge import merge_cards
from hf_cflat.hub.model_card import CARD_NAME, PLOT_NAME, build_card, render_plot
from hf_cflat.hub.task_upload import TaskUpload
from hf_cflat.serialization import read_json

REQUEST_TIMEOUT_SECONDS = 60.0
"""The limit on `HubRepo.check` and on `HubRepo.create`."""
RETRY_ADVICE = "Earlier commits are intact, and the push can be repeated."

_MODEL_FILE_NAMES = {"config.json", "model.safetensors", "preprocessor_config.json"}
_T = TypeVar("_T")


class _Head(NamedTuple):
    """The newest commit of a repository."""

    commit: str | None
    file_names: set[str]
    history: list[TaskRecord]


@dataclass(frozen=True)
class HubRepo:
    """The destination of pushes. Constructing one sends no request.

    Args:
        repo_id: The repository. Without a namespace, it is the user's own.
        private: Whether a new repository is private, and an existing public one is rejected.
        include_exemplars: Whether training images are uploaded. None uploads them only to a repository that already
            holds exemplars, and False also deletes them from its `main` branch.
        token: The access token. Defaults to `HF_TOKEN` or the stored login.
    """

    repo_id: str
    private: bool = True
    include_exemplars: bool | None = None
    token: str | None = field(default=None, repr=False)

    @property
    def _api(self) -> HfApi:
        return HfApi(token=self.token)

    def check(self, history: Sequence[TaskRecord], more_to_come: bool) -> None:
        """Verify, without changing anything, that the repository is absent or can take these tasks.

        Args:
            history: The records of the tasks that are already learned.
            more_to_come: Whether more tasks will follow. Then the repository must not be ahead of `history`.

        Raises:
            InputError: If the repository is unreachable, is public against `private`, or holds another model.
        """

        def check_head() -> None:
            repo_id = self.repo_id if "/" in self.repo_id else self._api.get_full_repo_name(self.repo_id)
            try:
                replace(self, repo_id=repo_id)._read_head(history, more_to_come)
            except RepositoryNotFoundError:
                return

        self._call_with_timeout(check_head)

    def create(self) -> Self:
        """Create the repository if it is absent, verify write access, and return a copy with the full id.

        Raises:
            InputError: If the Hub rejects either request or does not reply in time.
        """

        def create_writable_repo() -> str:
            repo_id = self._api.create_repo(self.repo_id, private=self.private, exist_ok=True).repo_id
            # The query for a small file's upload mode requires write access, and uploads nothing.
            self._api.preupload_lfs_files(repo_id, [CommitOperationAdd(LEARNER_NAME, b"{}")])
            return repo_id

        return replace(self, repo_id=self._call_with_timeout(create_writable_repo))

    def push(self, upload: TaskUpload) -> str | None:
        """Commit and tag a task, skipping whatever an earlier push has done. `UploadQueue` adds the timeout.

        Args:
            upload: The task.

        Returns:
            A message for the log, or None if the repository already had the task.

        Raises:
            InputError: If the repository holds other tasks, or exemplars are required but missing or have metadata.
            SaveError: If a request fails.
        """
        tag = upload.tag
        with wrap_errors(f"Cannot push {tag} to {self.repo_id}", RETRY_ADVICE, Exception, raises=SaveError):
            head = self._read_head(upload.history, more_to_come=False)
            is_tagged = self._has_tag(tag)
            if len(head.history) > len(upload.history):
                return None if is_tagged else f"Skipped {tag}, because {self.repo_id} already holds a later task."
            is_new = len(head.history) < len(upload.history)
            if is_new and is_tagged:
                raise InputError(f"{self.repo_id} has an unrelated tag {tag}. Delete it, or choose another repository.")
            stored_exemplars = head.file_names.intersection(upload.exemplar_files)
            include_exemplars = bool(stored_exemplars) if self.include_exemplars is None else self.include_exemplars
            commit = head.commit
            if is_new or stored_exemplars != set(upload.exemplar_files if include_exemplars else ()):
                commit = self._commit(upload, head, include_exemplars)
            elif is_tagged:
                return None
            if is_tagged:
                self._api.delete_tag(self.repo_id, tag=tag)
            self._api.create_tag(self.repo_id, tag=tag, revision=commit)
        contents = " with its exemplars (training images)" if include_exemplars and upload.exemplar_files else ""
        return f"Pushed {tag}{contents} to {self._api.endpoint}/{self.repo_id}."

    def _read_head(self, history: Sequence[TaskRecord], more_to_come: bool) -> _Head:
        """Return the newest commit, unless the repository is public or its tasks diverge from `history`."""
        info = self._api.repo_info(self.repo_id)
        if self.private and not info.private:
            raise InputError(
                f"{self.repo_id} is public. Choose another repository, or pass `--hub_private_repo false`."
            )
        file_names = set(self._api.list_repo_files(self.repo_id, revision=info.sha))
        remote_history = []
        if LEARNER_NAME in file_names:
            entries = self._download(LEARNER_NAME, info.sha, read_json)["history"]
            remote_history = [parse_model(TaskRecord, entry) for entry in entries]
        elif file_names & _MODEL_FILE_NAMES:
            raise InputError(f"{self.repo_id} holds a model that hf-cflat did not push. Choose another hub_model_id.")
        diverges = any(remote != local for remote, local in zip(remote_history, history, strict=False))
        if diverges or (more_to_come and len(remote_history) > len(history)):
            raise InputError(
                f"{self.repo_id} holds tasks that this run did not start from, up to task-{len(remote_history) - 1}. "
                "Choose another hub_model_id, or continue from that repository with `hf-cflat learn`."
            )
        return _Head(info.sha, file_names, remote_history)

    def _commit(self, upload: TaskUpload, head: _Head, include_exemplars: bool) -> str:
        files = dict(upload.files)
        if include_exemplars:
            for name, path in upload.exemplar_files.items():
                if not path.is_file():
                    raise InputError(
                        f"{self.repo_id} is to hold {upload.tag}'s exemplars, but {path} is missing. "
                        "Restore it, or pass `--hub_include_exemplars false`."
                    )
                if upload.exemplars_have_metadata:
                    raise InputError(
                        f"{path} is from an earlier release, and its images may hold metadata such as GPS tags. "
                        "Write a copy without it with `hf-cflat export --include_exemplars`, and push that."
                    )
                files[name] = path
        files[CARD_NAME] = self._update_card(upload, head, include_exemplars).encode()
        files[PLOT_NAME] = render_plot(upload.results)
        stale_names = head.file_names.intersection(upload.exemplar_files).difference(files)
        operations: list[CommitOperationAdd | CommitOperationDelete] = [
            *(CommitOperationAdd(name, source) for name, source in files.items()),
            *(CommitOperationDelete(name) for name in stale_names),
        ]
        # With parent_commit the Hub rejects the commit, and so keeps the card, if the card was edited meanwhile.
        return self._api.create_commit(
            self.repo_id, operations, commit_message=upload.tag, parent_commit=head.commit
        ).oid

    def _update_card(self, upload: TaskUpload, head: _Head, include_exemplars: bool) -> str:
        license_metadata = read_base_license(upload.base_model_id, upload.base_model_directory, self.token)
        generated = build_card(upload, self.repo_id, include_exemplars, license_metadata)
        if CARD_NAME not in head.file_names:
            return merge_cards(generated)
        current = self._download(CARD_NAME, head.commit, _read_text)
        head_tag = f"task-{len(head.history) - 1}"
        has_pushed_card = self._has_tag(head_tag) and self._api.file_exists(self.repo_id, CARD_NAME, revision=head_tag)
        last_pushed = self._download(CARD_NAME, head_tag, _read_text) if has_pushed_card else ""
        return merge_cards(generated, current, last_pushed)

    def _download(self, name: str, revision: str | None, read: Callable[[Path], _T]) -> _T:
        with TemporaryDirectory() as directory:
            path = self._api.hf_hub_download(self.repo_id, name, revision=revision, local_dir=directory)
            return read(Path(str(path)))

    def _has_tag(self, tag: str) -> bool:
        try:
            self._api.repo_info(self.repo_id, revision=tag)
        except RevisionNotFoundError:
            return False
        return True

    def _call_with_timeout(self, function: Callable[[], _T]) -> _T:
        """Most methods of `HfApi` have no timeout. A daemon thread, unlike an executor's, does not delay the exit."""
        future: Future[_T] = Future()

        def set_outcome() -> None:
            try:
                future.set_result(function())
            except Exception as error:
                future.set_exception(error)

        thread = threading.Thread(target=set_outcome, daemon=True)
        thread.start()
        thread.join(REQUEST_TIMEOUT_SECONDS)
        context = f"Cannot write to {self.repo_id}"
        if not future.done():
            raise InputError(f"{context}: no reply within {REQUEST_TIMEOUT_SECONDS:.0f} seconds. Try again later.")
        with wrap_errors(context, "Check hub_model_id and the login (`hf auth login`), or try again later.", Exception):
            return future.result()


def _read_text(path: Path) -> str:
    return path.read_text(encoding="utf-8-sig")
