"""SLCA: slow learner with classifier alignment."""

import math
from copy import deepcopy
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from hf_cflat.data import LabeledImages, Task
from hf_cflat.formats.migrations import migrate_class_statistics
from hf_cflat.methods.base import Encode, Method, register_method
from hf_cflat.serialization import read_tensors, write_tensors
from hf_cflat.validation import COUNT, POSITIVE, check_ranges

STATISTICS_NAME = "class_statistics.safetensors"
SAMPLES_PER_CLASS = BATCH_SIZE = 256
MAX_SAMPLES_PER_EPOCH = 2**16
"""Bounds the number of alignment steps. A step's cost is linear in the classes, so the total would be quadratic."""
MAX_SAMPLES_IN_MEMORY = 2**15
COVARIANCE_FLOOR = 1e-4
TEMPERATURE = 0.1
MIN_LOGIT_NORM = 0.5
"""The minimum norm of the logits at the start of alignment, relative to the norm of the features."""


@dataclass
class AlignmentOptions:
    """The options of SLCA.

    Args:
        alignment_epochs: The number of epochs for which the head trains on sampled features.
        alignment_rate: The learning rate of that training.
        freeze_old_heads: Whether the head's rows of the classes that are absent from a task are exempt from its
            weight decay. They have no gradient either way.
    """

    alignment_epochs: int = 5
    alignment_rate: float = 0.01
    freeze_old_heads: bool = False

    def __post_init__(self) -> None:
        check_ranges(self, alignment_epochs=COUNT, alignment_rate=POSITIVE)


def compute_mean_task_norm(logits: Tensor, task_sizes: list[int]) -> Tensor:
    """Return, for each row, the mean over the tasks of the norm of that task's logits.

    Args:
        logits: One row per sample, with the columns in task order.
        task_sizes: The number of new classes in each task. Tasks without any are skipped.
    """
    # Consecutive tasks of one size take one operation, however many there are.
    groups = [(len(list(tasks)), size) for size, tasks in groupby(size for size in task_sizes if size)]
    parts = logits.split([task_count * size for task_count, size in groups], 1)
    norms = [part.unflatten(1, shape).norm(dim=2) for part, shape in zip(parts, groups, strict=True)]
    return torch.cat(norms, 1).mean(1)


@register_method("slca")
class SLCA(Method):
    """A low backbone learning rate, and a head aligned on samples of each class's Gaussian (Zhang et al., ICCV 2023).

    A task's classes share one covariance. A covariance per class would be large, and singular for a small class.
    """

    options_class = AlignmentOptions
    takes_known_classes = True
    files = (STATISTICS_NAME,)
    backbone_lr_multiplier = 0.2
    statistics: dict[str, Tensor]
    """Each task's `labels`, their `means` and the Cholesky `factor` of their covariance, and the unaligned head."""

    def begin_task(self, task: Task, generator: torch.Generator) -> None:
        if task.first_label:
            self.model.head.load_state_dict({name: self.statistics[name] for name in ("weight", "bias")})
        else:
            self.statistics = {}
        self.generator = generator
        super().begin_task(task, generator)

    def end_task(self, encode: Encode) -> None:
        if self.options.freeze_old_heads and self.task.first_label:
            self._restore_absent_rows()
        self._add_task_statistics(encode)
        head = deepcopy(self.model.head)
        self.statistics |= {name: weight.to("cpu", copy=True) for name, weight in head.state_dict().items()}
        if self.task.first_label:
            scale = self._scale_up_head(head)
            self._align_head(head)
            self.model.head.load_state_dict({name: weight / scale for name, weight in head.state_dict().items()})

    @torch.no_grad()
    def _restore_absent_rows(self) -> None:
        """The loss does not read these rows, so restoring them after training equals freezing them."""
        labels = sorted(set(range(self.task.first_label)) - set(self.task.present_labels))
        for name, weight in self.model.head.named_parameters():
            weight[labels] = self.statistics[name][labels].to(weight)

    def _add_task_statistics(self, encode: Encode) -> None:
        width = self.model.backbone.width
        gram = torch.zeros(width, width, dtype=torch.float64, device=self.device)

        def encode_and_update_gram(images: LabeledImages) -> Tensor:
            features = encode(images).double()
            device_features = features.to(gram.device)
            gram.addmm_(device_features.T, device_features)
            return features

        labels = torch.tensor(self.task.present_labels)
        sums = self.compute_class_sums(encode_and_update_gram)[labels]
        means = sums / self.count_class_images()[labels, None]
        covariance = (gram - sums.to(gram).T @ means.to(gram)) / max(len(self.task.train) - len(means), 1)
        covariance.diagonal().add_(COVARIANCE_FLOOR)
        self.statistics |= {
            f"labels.{self.task.index}": labels,
            f"means.{self.task.index}": means.float(),
            f"factor.{self.task.index}": torch.linalg.cholesky(covariance).float().cpu(),
        }

    def _get_statistics(self, name: str) -> list[Tensor]:
        return [self.statistics[f"{name}.{index}"] for index in range(len(self.model.task_sizes))]

    @torch.no_grad()
    def _scale_up_head(self, head: nn.Linear) -> float:
        """The alignment loss is scale-invariant, so its steps are too large for a head of small norm."""
        labels = torch.cat(self._get_statistics("labels"))
        means = torch.cat(self._get_statistics("means"))
        if not head.weight.any():  # Tasks of one class leave the head at zero. Start from the nearest class mean.
            weight = torch.zeros(head.weight.shape)
            weight[labels] = means - means.mean(0)
            head.weight.copy_(weight)
            head.bias.copy_(-weight @ means.mean(0) - weight.square().sum(1) / 2)
        means = means.to(head.weight.device)
        logit_norm = torch.cat([head(batch).norm(dim=1) for batch in means.split(BATCH_SIZE)]).mean().clamp(min=1e-6)
        scale = max((MIN_LOGIT_NORM * means.norm(dim=1).mean() / logit_norm).item(), 1)
        for parameter in head.parameters():
            parameter.mul_(scale)
        return scale

    def _align_head(self, head: nn.Linear) -> None:
        epochs, task_sizes, device = self.options.alignment_epochs, self.model.task_sizes, head.weight.device
        samples_per_class = min(SAMPLES_PER_CLASS, math.ceil(MAX_SAMPLES_PER_EPOCH / sum(task_sizes)))
        chunk_count = math.ceil(sum(task_sizes) * samples_per_class / MAX_SAMPLES_IN_MEMORY)
        # Fewer samples take proportionally larger steps, so each class's row moves as far in an epoch.
        learning_rate = self.options.alignment_rate * SAMPLES_PER_CLASS / samples_per_class
        optimizer = torch.optim.SGD(head.parameters(), learning_rate, momentum=0.9, weight_decay=5e-4)
        scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, epochs)
        for _ in range(epochs):
            for _ in range(chunk_count):
                features, labels = self._sample_features(math.ceil(samples_per_class / chunk_count), device)
                for rows in torch.randperm(len(labels), generator=self.generator).to(device).split(BATCH_SIZE):
                    logits = head(features[rows])
                    norms = compute_mean_task_norm(logits, task_sizes).clamp(min=1e-2)
                    optimizer.zero_grad()
                    cross_entropy(logits / (TEMPERATURE * norms[:, None]), labels[rows]).backward()
                    optimizer.step()
            scheduler.step()

    def _sample_features(self, samples_per_class: int, device: torch.device) -> tuple[Tensor, Tensor]:
        """Return features and their labels. The tasks that had images of a class share its samples equally."""
        task_labels = self._get_statistics("labels")
        sample_counts = (samples_per_class / torch.cat(task_labels).bincount()).ceil().long()
        features, labels = [], []
        for index, present_labels in enumerate(task_labels):
            # Older means are scaled down, because the features have drifted since they were computed.
            means = (0.9 + 0.1 * (index + 1) / len(task_labels)) * self.statistics[f"means.{index}"]
            centers = means.repeat_interleave(sample_counts[present_labels], 0)
            # Drawn on the CPU, so that the samples do not depend on the device.
            noise = torch.randn(centers.shape, generator=self.generator).to(device)
            features.append(centers.to(device) + noise @ self.statistics[f"factor.{index}"].to(device).T)
            labels.append(present_labels.repeat_interleave(sample_counts[present_labels]))
        return torch.cat(features), torch.cat(labels).to(device)

    def save(self, directory: Path) -> None:
        write_tensors(directory / STATISTICS_NAME, self.statistics)

    def load(self, directory: Path) -> None:
        self.statistics = migrate_class_statistics(read_tensors(directory / STATISTICS_NAME), self.model.task_sizes)
