"""DER++: dark experience replay."""

from dataclasses import dataclass
from itertools import chain
from pathlib import Path

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

from hf_cflat.data import LabeledImages, Task
from hf_cflat.methods.base import Batch, Encode, register_method
from hf_cflat.methods.replay import Replay
from hf_cflat.methods.settings import MethodSettings
from hf_cflat.models import Classifier, Output
from hf_cflat.serialization import read_tensors, write_tensors
from hf_cflat.validation import NON_NEGATIVE, check_ranges

LOGITS_NAME = "exemplar_logits.safetensors"


@dataclass
class DarkReplayOptions:
    """The options of DER++.

    Args:
        logit_weight: α, the weight of the squared error between the exemplars' logits and their stored logits.
        label_weight: β, the weight of the exemplars' cross-entropy.
    """

    logit_weight: float = 0.3
    label_weight: float = 0.5

    def __post_init__(self) -> None:
        check_ranges(self, logit_weight=NON_NEGATIVE, label_weight=NON_NEGATIVE)


@register_method("derpp")
class DERPlusPlus(Replay):
    """Replays each exemplar's label, and the logits that it had when it was stored (Buzzega et al., NeurIPS 2020).

    The memory is repeated to about the size of the task, so that exemplars fill half of a batch. The mean loss over
    the training images is CE(task) + α·MSE(memory) + β·CE(memory).
    """

    options_class = DarkReplayOptions
    files = (*Replay.files, LOGITS_NAME)

    def __init__(self, model: Classifier, config: MethodSettings) -> None:
        super().__init__(model, config)
        self.exemplar_logits = torch.zeros(0, 0)
        """One row per exemplar, in the memory's order. It is NaN for a class that was added after the exemplar."""
        self.exemplar_labels = torch.zeros(0, dtype=torch.int64)

    def begin_task(self, task: Task, generator: torch.Generator) -> None:
        super().begin_task(task, generator)
        self.exemplar_logits = self.exemplar_logits.to(self.device)

    def _count_memory_repeats(self) -> int:
        return max(round(len(self.task.train) / len(self.exemplar_logits)), 1)

    def training_images(self) -> LabeledImages:
        if not self.task.first_label:
            return self.task.train
        exemplars = self.memory.get_images()
        return self.task.train + exemplars.select(np.tile(np.arange(len(exemplars)), self._count_memory_repeats()))

    def prepare_batch(self, batch: Batch) -> Batch:
        if not self.task.first_label:
            return batch
        task_size, memory_size = len(self.task.train), len(self.exemplar_logits)
        replayed_count = memory_size * self._count_memory_repeats()
        is_exemplar = batch["rows"] >= task_size
        # The reciprocal of each part's share of the training images turns their mean into a sum of two means.
        task_weights = ~is_exemplar * (1 + replayed_count / task_size)
        memory_weights = is_exemplar * (1 + task_size / replayed_count)
        stored_logits = self.exemplar_logits[(batch["rows"] - task_size) % memory_size]
        is_stored = ~stored_logits.isnan()
        column_weights = is_stored / is_stored.sum(1, keepdim=True)
        return {
            **batch,
            "label_weights": task_weights + self.options.label_weight * memory_weights,
            "logit_weights": self.options.logit_weight * memory_weights[:, None] * column_weights,
            "stored_logits": stored_logits.nan_to_num(),
        }

    def loss(self, output: Output, batch: Batch) -> Tensor:
        targets = batch.get("stored_logits")
        if targets is None:
            return super().loss(output, batch)
        smoothing = self.config.label_smoothing_factor
        label_losses = cross_entropy(output.logits, batch["labels"], reduction="none", label_smoothing=smoothing)
        squared_errors = (output.logits[:, : targets.shape[1]] - targets).square()
        return (batch["label_weights"] * label_losses + (batch["logit_weights"] * squared_errors).sum(1)).mean()

    @torch.no_grad()
    def end_task(self, encode: Encode) -> None:
        previous_logits = self.exemplar_logits.cpu()
        previous_rows = {image: row for row, image in enumerate(chain.from_iterable(self.memory.by_class))}
        super().end_task(encode)
        exemplars = self.memory.get_images()
        sources = torch.tensor([previous_rows.get(image, -1) for image in chain.from_iterable(self.memory.by_class)])
        is_new = sources < 0
        logits = torch.full((len(exemplars), self.task.labels.stop), torch.nan)
        logits[~is_new, : previous_logits.shape[1]] = previous_logits[sources[~is_new]]
        if is_new.any():
            features = encode(exemplars.select(np.flatnonzero(is_new.numpy())))
            logits[is_new] = self.model.head(features.to(self.device)).cpu()
        self.exemplar_logits, self.exemplar_labels = logits, torch.from_numpy(exemplars.labels)

    def save(self, directory: Path) -> None:
        super().save(directory)
        write_tensors(directory / LOGITS_NAME, {"logits": self.exemplar_logits, "labels": self.exemplar_labels})

    def load(self, directory: Path) -> None:
        super().load(directory)
        stored = read_tensors(directory / LOGITS_NAME)
        self.exemplar_logits, self.exemplar_labels = stored["logits"], stored["labels"]
