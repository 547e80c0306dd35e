"""Experience replay, the base of all methods with an exemplar memory."""

from pathlib import Path
from typing import ClassVar

import torch
from torch import Tensor
from torch.nn.functional import normalize

from hf_cflat.data import LabeledImages, Task
from hf_cflat.errors import InputError
from hf_cflat.formats.migrations import migrate_exemplars
from hf_cflat.methods.base import Batch, Encode, Method, register_method
from hf_cflat.methods.exemplar_memory import ExemplarMemory
from hf_cflat.methods.settings import DEFAULT_MEMORY_SIZE, MethodSettings
from hf_cflat.models import Classifier, Output
from hf_cflat.serialization import read_tensors, write_tensors

EXEMPLARS_NAME = "exemplars.safetensors"
MEANS_NAME = "class_means.safetensors"


@register_method("replay")
class Replay(Method):
    """Trains on each task together with the exemplars of the earlier tasks."""

    takes_known_classes = True
    files: ClassVar[tuple[str, ...]] = (MEANS_NAME,)
    image_files = (EXEMPLARS_NAME,)

    def __init__(self, model: Classifier, config: MethodSettings) -> None:
        super().__init__(model, config)
        self.memory = ExemplarMemory(model.preprocessing.size)

    def get_class_quota(self, num_classes: int) -> int:
        """Return the maximum number of exemplars of one class.

        Args:
            num_classes: The number of classes that share `memory_size`.
        """
        return self.config.memory_per_class or (self.config.memory_size or DEFAULT_MEMORY_SIZE) // num_classes

    def check(self, tasks: list[Task]) -> None:
        if len(self.memory.by_class) < len(self.model.class_names):
            raise InputError(
                f"{self.config.method} needs its exemplars to learn more, and this task has no {EXEMPLARS_NAME}. "
                "Use the task inside its run's output_dir, or copy it from there with "
                "`hf-cflat export --include_exemplars` or `hf-cflat push --hub_include_exemplars`."
            )
        num_classes = tasks[-1].labels.stop
        if not self.get_class_quota(num_classes):
            raise InputError(
                f"memory_size={self.config.memory_size or DEFAULT_MEMORY_SIZE} is less than one exemplar for each of "
                f"{num_classes} classes. Raise memory_size, or set memory_per_class."
            )

    def training_images(self) -> LabeledImages:
        return self.task.train + self.memory.get_images()

    def get_exemplars(self) -> LabeledImages:
        return self.memory.get_images()

    def loss(self, output: Output, batch: Batch) -> Tensor:
        return self.cross_entropy(output.logits, batch["labels"])

    def end_task(self, encode: Encode) -> None:
        self.class_means = self.memory.update(
            self.task, self.get_class_quota(self.task.labels.stop), encode, self.device
        )

    @torch.no_grad()
    def align_head(self) -> None:
        """Apply weight alignment: scale the new classes' rows to the mean norm of the old classes' rows."""
        old_rows, new_rows = self.model.head.weight.split([self.task.first_label, len(self.task.labels)])
        if old_rows.any() and new_rows.any():
            factor = old_rows.norm(dim=1).mean() / new_rows.norm(dim=1).mean()
            # Zero-initialized rows are short because they have had fewer steps. Scaling them up increases the bias.
            new_rows *= factor.clamp(max=1) if self.config.head_init == "zeros" else factor

    def compute_other_scores(self, features: Tensor) -> dict[str, Tensor]:
        return {"nme": normalize(features) @ self.class_means.to(features.device).T}

    def save(self, directory: Path) -> None:
        write_tensors(directory / MEANS_NAME, {"class_means": self.class_means})
        if self.memory.by_class:
            write_tensors(directory / EXEMPLARS_NAME, self.memory.state_dict())

    def load(self, directory: Path) -> None:
        self.class_means = read_tensors(directory / MEANS_NAME)["class_means"]
        # A task that was shared without its exemplars can still predict.
        if (directory / EXEMPLARS_NAME).exists():
            self.memory.load_state_dict(migrate_exemplars(read_tensors(directory / EXEMPLARS_NAME)))
