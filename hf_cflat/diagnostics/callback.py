"""A callback that records the drift of the gradients during training."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from hf_cflat.diagnostics.gradients import compute_exact_gradients, measure_drift
from hf_cflat.distributed import propagate_rank_errors
from hf_cflat.errors import InputError
from hf_cflat.formats.diagnostics import GRADIENTS
from hf_cflat.optim import NonFiniteGradient
from hf_cflat.serialization import read_tensors, write_tensors
from hf_cflat.trainer import CFlatTurboTrainer
from hf_cflat.trainer.observers import StepObserver
from hf_cflat.validation import COUNT, check_ranges

VECTORS_NAME = "gradient_diagnostics.safetensors"


class GradientDiagnostics(StepObserver):
    """Records g, g_0, g_vs and g_vf: their norms, and their distance and cosine to their previous values.

    Each measurement runs four extra passes under any rule, and does not change the result of training.

    Args:
        interval: The number of steps between measurements.
    """

    def __init__(self, interval: int = 5) -> None:
        self.interval = interval
        check_ranges(self, interval=COUNT)
        self._is_active = False
        self._previous_vectors: dict[str, Tensor] = {}
        """The latest measurement's vectors, and its `step`."""

    def begin(self, trainer: CFlatTurboTrainer, checkpoint: str | None) -> None:
        """Start the task's records, or restore those up to `checkpoint`."""
        if trainer.is_fsdp_enabled:
            raise InputError("gradient_diagnostics requires unsharded gradients, not FSDP. Use DDP, or disable it.")
        self._run_dir, self._task_index, self._rho = trainer.run_dir, trainer.task_index, trainer.rule.config.rho
        self._should_save = trainer.args.should_save
        self._records: list[dict[str, Any]] = []
        self._previous_vectors = {}
        with propagate_rank_errors():
            if checkpoint and self._should_save:
                self._restore_records(Path(checkpoint), trainer.state.global_step)
            self._write_records()
        self._is_active = True

    def _restore_records(self, checkpoint: Path, step: int) -> None:
        saved = GRADIENTS.read(self._run_dir, self._task_index)
        if saved is not None:
            if saved["interval"] != self.interval:
                raise InputError(
                    f"{GRADIENTS.get_path(self._run_dir, self._task_index)} has interval={saved['interval']}, "
                    f"not {self.interval}. Resume with that interval, or move the file."
                )
            # The steps after the checkpoint are repeated.
            self._records = [record for record in saved["records"] if record["step"] <= step]
        if (checkpoint / VECTORS_NAME).is_file():
            self._previous_vectors = read_tensors(checkpoint / VECTORS_NAME)

    def on_train_begin(self, *args: object, **kwargs: object) -> None:
        """Reject a trainer that does not emit the events of `StepObserver`."""
        if not self._is_active:
            raise InputError("GradientDiagnostics needs the step's batch. Use CFlatTurboTrainer or ContinualLearner.")

    def before_step(self, trainer: CFlatTurboTrainer, run_pass: Callable[[], Tensor]) -> None:
        """Measure the gradients on every `interval`-th step."""
        step, scaler = trainer.state.global_step + 1, trainer.accelerator.scaler
        if step % self.interval:
            return
        try:
            vectors = compute_exact_gradients(trainer.model, run_pass, self._rho, scaler.get_scale() if scaler else 1.0)
        except NonFiniteGradient:
            return  # Expected under fp16. The step's own passes determine whether training can continue.
        if self._should_save:
            previous = self._previous_vectors if self._previous_vectors.get("step") == step - self.interval else {}
            self._records.append(
                {"step": step} | {name: measure_drift(vector, previous.get(name)) for name, vector in vectors.items()}
            )
            self._previous_vectors = vectors | {"step": torch.tensor(step)}

    def save(self, checkpoint: Path) -> None:
        """Write the records, and add the latest vectors to `checkpoint`."""
        self._write_records()
        write_tensors(checkpoint / VECTORS_NAME, self._previous_vectors)

    def on_train_end(self, *args: object, **kwargs: object) -> None:
        """Write the records, and release the vectors."""
        self._is_active, self._previous_vectors = False, {}
        with propagate_rank_errors():
            self._write_records()

    def _write_records(self) -> None:
        if self._should_save:
            content = {"task": self._task_index, "rho": self._rho, "interval": self.interval, "records": self._records}
            GRADIENTS.write(self._run_dir, self._task_index, content)
