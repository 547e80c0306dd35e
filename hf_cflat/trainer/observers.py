"""Callbacks that need more access to a step than `TrainerCallback` gives."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from torch import Tensor
from transformers import Trainer, TrainerCallback


class StepObserver(TrainerCallback):
    """A callback with three more events, which only `CFlatTurboTrainer` emits."""

    def begin(self, trainer: Any, checkpoint: str | None) -> None:
        """Called on every rank, before `on_train_begin`.

        Args:
            trainer: The `CFlatTurboTrainer`.
            checkpoint: The directory that training resumes from, if any.
        """

    def before_step(self, trainer: Any, run_pass: Callable[[], Tensor]) -> None:
        """Called on every rank, before the rule's passes.

        Args:
            trainer: The `CFlatTurboTrainer`.
            run_pass: Runs forward and backward on the step's batch. The observer must undo its effects.
        """

    def save(self, checkpoint: Path) -> None:
        """Called on the ranks that save, before the checkpoint is renamed to its final path.

        Args:
            checkpoint: The directory to write into.
        """


def get_observers(trainer: Trainer) -> list[StepObserver]:
    """Return the callbacks of type `StepObserver`.

    Args:
        trainer: The trainer that holds the callbacks.
    """
    return [callback for callback in trainer.callback_handler.callbacks if isinstance(callback, StepObserver)]
