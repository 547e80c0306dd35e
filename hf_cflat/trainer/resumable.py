"""The base class that lets training stop at any moment: atomic checkpoints, signals, and a validated resume."""

import math
import shutil
import time
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from pathlib import Path
from typing import Any

import torch
from accelerate.utils import save_fsdp_model, save_fsdp_optimizer
from safetensors.torch import load_file
from torch import nn
from torch.utils.data import DataLoader
from transformers import Trainer
from transformers.trainer import SCHEDULER_NAME, TRAINER_STATE_NAME
from transformers.trainer_utils import PREFIX_CHECKPOINT_DIR, TrainOutput, rotate_checkpoints
from transformers.utils import SAFE_WEIGHTS_NAME

from hf_cflat import compat
from hf_cflat.atomic import apply_umask, rename_atomically, wrap_save_errors
from hf_cflat.distributed import all_reduce_max, propagate_rank_errors
from hf_cflat.errors import InputError, Interrupted
from hf_cflat.formats.migrations import match_weight_names
from hf_cflat.patching import patch_attributes
from hf_cflat.trainer.checkpoints import resolve_checkpoint, validate_checkpoint_sharding, write_manifest
from hf_cflat.trainer.events import handle_events
from hf_cflat.trainer.signals import defer_signals, ignore_signals_in_worker

STAGING_NAME = ".checkpoint.partial"


class ResumableTrainer(Trainer):
    """A `Trainer` whose checkpoints are atomic and verified, and which saves one on SIGTERM and SIGINT.

    Attributes:
        save_seconds: A checkpoint is also due after this much training without one.
    """

    model: Any
    save_seconds = math.inf
    _resumed_checkpoint: str | None = None
    _pending_checkpoint: Path | None = None
    """The final path of the checkpoint that is being written."""
    _stop_signal = 0
    """The signal that all ranks have agreed to stop for."""

    def train(
        self, resume_from_checkpoint: str | bool | None = None, trial: Any = None, *args: Any, **kwargs: Any
    ) -> TrainOutput:
        """See `Trainer.train`.

        Args:
            resume_from_checkpoint: A checkpoint's path, or True for the latest valid one in `output_dir`.
            trial: The trial of a hyperparameter search.
            *args: Passed to `Trainer.train`.
            **kwargs: Passed to `Trainer.train`.

        Raises:
            InputError: The checkpoint is missing or corrupt, or does not fit the model.
            Interrupted: A signal has stopped training, after a checkpoint was saved.
            SaveError: A checkpoint could not be written.
        """
        self._resumed_checkpoint = None
        if resume_from_checkpoint:
            with propagate_rank_errors():
                self._resumed_checkpoint = resolve_checkpoint(resume_from_checkpoint, str(self.args.output_dir))
                validate_checkpoint_sharding(Path(self._resumed_checkpoint), self.is_fsdp_enabled)
        self._stop_signal = 0
        self._saved_at = time.monotonic()
        with (
            defer_signals() as self._stop_request,
            handle_events(
                self,
                on_step_end=self._request_save_if_due,
                on_prediction_step=partial(self._interrupt_evaluation, trial),
                on_save=self._raise_if_stopping,
            ),
        ):
            return super().train(self._resumed_checkpoint, trial, *args, **kwargs)

    def get_batch_samples(self, epoch_iterator: Iterator, num_batches: int, device: torch.device) -> tuple[list, Any]:
        """See `Trainer.get_batch_samples`. Resumed at `max_steps` inside an epoch, that would take one more step."""
        if self.state.global_step >= self.state.max_steps:
            self.control.should_training_stop = True
            return [], None
        return super().get_batch_samples(epoch_iterator, num_batches, device)

    # Signals

    def get_train_dataloader(self) -> DataLoader:
        """See `Trainer.get_train_dataloader`. The workers ignore signals."""
        return _protect_workers(super().get_train_dataloader())

    def get_eval_dataloader(self, eval_dataset: Any = None) -> DataLoader:
        """See `Trainer.get_eval_dataloader`. The workers ignore signals."""
        return _protect_workers(super().get_eval_dataloader(eval_dataset))

    def _is_checkpoint_due(self) -> bool:
        return time.monotonic() - self._saved_at > self.save_seconds

    def _request_save_if_due(self) -> None:
        # A signal may reach one rank only, and each rank has its own clock.
        self._stop_signal, is_due = all_reduce_max(self._stop_request.signal_number, int(self._is_checkpoint_due()))
        if self._stop_signal or is_due:
            self.control.should_save = True
        if self._stop_signal:
            self.control.should_evaluate = False

    def _interrupt_evaluation(self, trial: Any) -> None:
        (self._stop_signal,) = all_reduce_max(self._stop_request.signal_number)
        if self._stop_signal:
            self._save_checkpoint(self.model_wrapped, trial)
            self.callback_handler.on_save(self.args, self.state, self.control)

    def _raise_if_stopping(self) -> None:
        if self._stop_signal:
            raise Interrupted(self._stop_signal)

    # Saving

    def _save_checkpoint(self, model: nn.Module, trial: Any) -> None:
        """Let the parent write into a staging directory, and rename the checkpoint once every rank has finished."""
        output_directory = Path(self._get_output_dir(trial))
        staging_directory = output_directory / STAGING_NAME
        checkpoint = output_directory / _get_checkpoint_name(self.state.global_step)
        staged_checkpoint = staging_directory / checkpoint.name
        with propagate_rank_errors():
            self._remove_directory(staging_directory)
        self._pending_checkpoint = checkpoint
        try:
            # The parent's push would upload the staging directory.
            with self._guard_write(), patch_attributes(self.args, push_to_hub=False):
                super()._save_checkpoint(model, trial)
            best_checkpoint = output_directory / _get_checkpoint_name(self.state.best_global_step)
            if best_checkpoint == checkpoint or best_checkpoint.is_dir():
                self.state.best_model_checkpoint = str(best_checkpoint)
            with self._guard_write():
                self._save_additional_state(staged_checkpoint)
                if self.args.should_save:
                    self._commit_checkpoint(staged_checkpoint, checkpoint)
        finally:
            self._pending_checkpoint = None
            self._remove_directory(staging_directory)
        self._saved_checkpoint, self._saved_at = checkpoint, time.monotonic()

    def _get_output_dir(self, trial: Any) -> str:
        if self._pending_checkpoint is not None:
            return str(self._pending_checkpoint.with_name(STAGING_NAME))
        return super()._get_output_dir(trial)

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        """See `Trainer.save_model`. Inside a checkpoint, the weights keep the names that the model has in memory."""
        is_checkpoint = self._pending_checkpoint is not None
        with (
            self._guard_write() if is_checkpoint else nullcontext(),
            compat.keep_weight_names(self.model) if is_checkpoint else nullcontext(),
        ):
            super().save_model(output_dir, _internal_call)
        if self.args.should_save:
            for path in Path(output_dir or str(self.args.output_dir)).glob("*.safetensors"):
                apply_umask(path)

    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        if self._needs_optimizer_state() and not self.is_fsdp_enabled:
            super()._save_optimizer_and_scheduler(output_dir)
            return
        if self.is_fsdp_enabled:
            plugin = self.accelerator.state.fsdp_plugin
            with self._guard_write():
                save_fsdp_model(plugin, self.accelerator, self.model, output_dir, adapter_only=True)
            if self._needs_optimizer_state():
                save_fsdp_optimizer(plugin, self.accelerator, self.optimizer, self.model, output_dir)
        if self.args.should_save and self.lr_scheduler is not None:
            torch.save(self.lr_scheduler.state_dict(), Path(output_dir, SCHEDULER_NAME))

    def _needs_optimizer_state(self) -> bool:
        """Return whether training can take more steps from the checkpoint that is being written."""
        return True

    def _save_additional_state(self, checkpoint: Path) -> None:
        """Add a subclass's files to the staged `checkpoint`. Called on every rank."""

    @contextmanager
    def _guard_write(self) -> Iterator[None]:
        """Raise a failed write on all ranks, which would otherwise block in the next collective operation."""
        assert self._pending_checkpoint is not None
        with propagate_rank_errors(), wrap_save_errors(self._pending_checkpoint):
            yield

    def _commit_checkpoint(self, staged_checkpoint: Path, checkpoint: Path) -> None:
        self.state.save_to_json(str(staged_checkpoint / TRAINER_STATE_NAME))  # With the best checkpoint's final path.
        write_manifest(staged_checkpoint)
        if checkpoint.exists():
            checkpoint.replace(staged_checkpoint.with_name("replaced"))
        rename_atomically(staged_checkpoint, checkpoint)
        rotate_checkpoints(
            str(checkpoint.parent), self.args.save_total_limit, self.state.best_model_checkpoint, use_mtime=True
        )

    def _remove_directory(self, directory: Path) -> None:
        if self.args.should_save:
            shutil.rmtree(directory, ignore_errors=True)

    # Loading

    def _load_from_checkpoint(self, resume_from_checkpoint: str, model: nn.Module | None = None) -> None:
        """Translate the weight names of another transformers release, whose weights the parent would skip."""
        weights_path = Path(resume_from_checkpoint, SAFE_WEIGHTS_NAME)
        if self.is_fsdp_enabled or not weights_path.is_file():
            super()._load_from_checkpoint(resume_from_checkpoint, model)
            return
        weights = match_weight_names(load_file(weights_path), self.model.state_dict().keys())
        load_result = self.model.load_state_dict(weights, strict=False)
        if load_result.unexpected_keys:
            raise InputError(
                f"The checkpoint's weight {load_result.unexpected_keys[0]} does not exist in this model. "
                "Use the model that the checkpoint was saved with."
            )
        self._issue_warnings_after_load(load_result)


def _get_checkpoint_name(step: int | None) -> str:
    return f"{PREFIX_CHECKPOINT_DIR}-{step}"


def _protect_workers(prepared_loader: DataLoader) -> DataLoader:
    loader = getattr(prepared_loader, "base_dataloader", prepared_loader)
    # The parent returns the same loader again if its workers are persistent.
    if getattr(loader.worker_init_fn, "func", None) is not ignore_signals_in_worker:
        loader.worker_init_fn = partial(ignore_signals_in_worker, worker_init_fn=loader.worker_init_fn)
    return prepared_loader
