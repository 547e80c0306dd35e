"""The base class that implements `push_to_hub`. The upstream one uploads all of `output_dir`, and saves the token."""

import logging
import shutil
import threading
from concurrent.futures import Future, wait
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from huggingface_hub import CommitInfo, HfApi
from transformers.trainer_utils import HubStrategy, TrainOutput

from hf_cflat.distributed import all_reduce_max
from hf_cflat.patching import patch_attributes
from hf_cflat.trainer.events import handle_events
from hf_cflat.trainer.resumable import ResumableTrainer

UPLOADED_PATTERNS = ("README.md", "*_results.json", "trainer_state.json", "runs/**/events.out.tfevents.*")
"""The files of `output_dir` that are uploaded beside those that `save_model` writes."""

logger = logging.getLogger("hf_cflat")


class PushingTrainer(ResumableTrainer):
    """A trainer that pushes only its own files, creates private repositories by default, and stores no token."""

    _latest_upload: Future | None = None

    def train(self, *args: Any, **kwargs: Any) -> TrainOutput:
        """See `ResumableTrainer.train`. It returns after the last background upload."""
        with handle_events(self, on_save=self._push_checkpoint):
            output = super().train(*args, **kwargs)
        if self._latest_upload is not None:
            wait([self._latest_upload])
        return output

    def init_hf_repo(self, token: str | None = None, private: bool | None = None) -> None:
        """Create the repository.

        Args:
            token: Overrides `hub_token`.
            private: Overrides `hub_private_repo`. If both are None, a new repository is private.
        """
        # In the arguments, because the Trackio integration reads the visibility of its Space there.
        self.args.hub_private_repo = self.args.hub_private_repo is not False if private is None else private
        super().init_hf_repo(token)

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        """See `Trainer.save_model`. The pickled arguments have no `hub_token`."""
        with patch_attributes(self.args, hub_token=None):
            super().save_model(output_dir, _internal_call=True)
        if self.args.push_to_hub and not _internal_call:
            self.push_to_hub(commit_message="Model save")

    def push_to_hub(
        self,
        commit_message: str | None = "End of training",
        blocking: bool = True,
        token: str | None = None,
        revision: str | None = None,
        private: bool | None = None,
        **kwargs: Any,
    ) -> Any:
        """Save the model and its card to `output_dir`, and upload them. Every rank must call this.

        Args:
            commit_message: The commit's message.
            blocking: Whether to wait for the upload.
            token: Overrides `hub_token`.
            revision: Overrides `hub_revision`.
            private: Overrides `hub_private_repo` for a new repository.
            **kwargs: Passed to `create_model_card`.

        Returns:
            The `CommitInfo`, or its `Future` if `blocking` is false. None on all ranks but the first.
        """
        if self.hub_model_id is None:
            self.init_hf_repo(token, private)
        self.save_model(_internal_call=True)
        tags = kwargs.pop("tags", None) or []
        tags = [tags] if isinstance(tags, str) else list(tags)
        tags += [tag for tag in getattr(self.model, "model_tags", None) or [] if tag not in tags]
        model_name = kwargs.pop("model_name", None) or Path(self.args.hub_model_id or str(self.args.output_dir)).name
        self.create_model_card(model_name=model_name, tags=tags, **kwargs)
        # The interpreter waits at exit for a thread that is no daemon.
        upload = self._start_upload(commit_message, token=token, revision=revision, is_daemon=blocking)
        return upload.result() if upload is not None and blocking else upload

    def _push_checkpoint(self) -> None:
        """Upload in the background after a save. Like upstream, skip it during an earlier upload, except at the end."""
        args = self.args
        if not args.push_to_hub or args.hub_strategy == HubStrategy.END or self._stop_signal:
            return
        (is_busy,) = all_reduce_max(int(self._latest_upload is not None and not self._latest_upload.done()))
        if is_busy and not (args.hub_always_push or self.control.should_training_stop):
            return
        checkpoint_paths = {
            HubStrategy.CHECKPOINT: "last-checkpoint",
            HubStrategy.ALL_CHECKPOINTS: self._saved_checkpoint.name,
        }
        upload = self._start_upload(
            f"Training in progress, step {self.state.global_step}",
            checkpoint_path_in_repo=checkpoint_paths.get(HubStrategy(args.hub_strategy)),
        )
        if upload is not None:
            upload.add_done_callback(_log_upload_error)

    def _start_upload(
        self,
        commit_message: str | None,
        token: str | None = None,
        revision: str | None = None,
        checkpoint_path_in_repo: str | None = None,
        is_daemon: bool = True,
    ) -> Future | None:
        """Upload a snapshot after the earlier uploads. Training may change or delete the originals meanwhile."""
        self.callback_handler.on_push_begin(self.args, self.state, self.control)
        output_directory = Path(str(self.args.output_dir))
        output_directory.mkdir(parents=True, exist_ok=True)
        snapshot = TemporaryDirectory(prefix="_upload-", dir=output_directory)
        self.save_model(snapshot.name, _internal_call=True)
        if not self.is_world_process_zero():
            snapshot.cleanup()
            return None
        for pattern in UPLOADED_PATTERNS:
            for source in output_directory.glob(pattern):
                destination = snapshot.name / source.relative_to(output_directory)
                destination.parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(source, destination)
        if checkpoint_path_in_repo is not None:
            shutil.copytree(self._saved_checkpoint, Path(snapshot.name, checkpoint_path_in_repo))

        api = HfApi(token=token or self.args.hub_token)
        options: dict[str, Any] = {"repo_id": self.hub_model_id, "revision": revision or self.args.hub_revision}
        earlier_uploads = [self._latest_upload] if self._latest_upload is not None else []
        upload: Future[CommitInfo] = Future()

        def run_upload() -> None:
            try:
                with snapshot:
                    wait(earlier_uploads)
                    commit = api.upload_folder(folder_path=snapshot.name, commit_message=commit_message, **options)
            except Exception as error:
                upload.set_exception(error)
            else:
                upload.set_result(commit)

        threading.Thread(target=run_upload, daemon=is_daemon).start()
        self._latest_upload = upload
        return upload


def _log_upload_error(upload: Future) -> None:
    if upload.exception() is not None:
        cause = " ".join(str(upload.exception()).split())
        logger.warning(f"A background upload failed, and the next push includes its files: {cause}")
