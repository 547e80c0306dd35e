"""Distillation from the previous task's model, which iCaRL, WA and LwF add to their loss."""

from copy import deepcopy

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

from hf_cflat.data import Task
from hf_cflat.methods.base import Batch, Encode, Method
from hf_cflat.models import Classifier, Output


class DistillingMethod(Method):
    """Adds the cross-entropy with a teacher's softened probabilities to the loss of the next base class."""

    teacher: Classifier | None = None

    def get_distillation_weight(self) -> float:
        """Return the weight of the distillation loss."""
        return 1.0

    def begin_task(self, task: Task, generator: torch.Generator) -> None:
        if task.first_label:
            self.teacher = deepcopy(self.model).eval().requires_grad_(False)
        super().begin_task(task, generator)

    def prepare_batch(self, batch: Batch) -> Batch:
        if self.teacher is None:
            return batch
        logits = self.teacher(batch["pixel_values"]).logits
        return {**batch, "soft_targets": (logits / self.config.distillation_temperature).softmax(-1)}

    def loss(self, output: Output, batch: Batch) -> Tensor:
        classification_loss = super().loss(output, batch)
        targets = batch.get("soft_targets")
        if targets is None:
            return classification_loss
        old_logits = output.logits[:, : targets.shape[1]]
        distillation_loss = cross_entropy(old_logits / self.config.distillation_temperature, targets)
        return classification_loss + self.get_distillation_weight() * distillation_loss

    def end_task(self, encode: Encode) -> None:
        self.teacher = None
        super().end_task(encode)
