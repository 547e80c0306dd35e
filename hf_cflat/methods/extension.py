"""New rows for the head of a classifier that was trained elsewhere, whose own classes have no statistics.

Each new row is the LDA discriminant between its class and a Gaussian model of the original classes' images, plus
the original rows that respond to the new images. A threshold decides between old and new. It is high enough to keep
the predictions on simulated old features. Without reference images, those have the new images' source: the worst case.
"""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import linear

from hf_cflat.data import Task
from hf_cflat.data.files import format_name_sample
from hf_cflat.errors import InputError
from hf_cflat.methods.calibration import get_previous_weight, select_held_out_rows
from hf_cflat.methods.class_statistics import ClassStatistics, HeadWeights
from hf_cflat.methods.mahalanobis import MahalanobisMetric

SHRINKAGE = 0.7
TEMPERATURE = 7.0
ORIGINAL_ROW_VARIANCE = 0.5
"""The variance that is added along the original rows, relative to the within-class variance."""
NEW_MEAN_WEIGHT = 0.3
"""With reference images, how far their mean's prior is moved from a constant vector to the new classes."""
REFERENCE_MEAN_WEIGHT = 0.75
MISSED_SHARE = 0.04
"""The least share of the new classes' images that the threshold leaves to the original classes."""
RETAINED_SHARE = 0.97
"""The threshold is raised until this share of the reference images and simulated features keeps its prediction."""
SOURCE_VARIANCE_RATIO = 6.0
"""The assumed variance of a class mean that is due to its images' source, relative to that due to the class."""
SIMULATED_SPREAD = 1.75
"""The assumed spread of the old images, relative to the spread within a new class."""
SIMULATED_SHRINKAGE = 0.5
SIMULATED_COUNT = 2_000
FOLD_COUNT = 5
QUANTILE_COUNT = 100
MIN_CLASS_SIZE = 3

logger = logging.getLogger("hf_cflat")


def _create_empty() -> Tensor:
    return torch.zeros(0)


@dataclass(frozen=True)
class Extension:
    """What the new rows depend on, besides the class statistics. All tensors are on the CPU.

    An image's margin is its class's logit, before the threshold, minus the largest logit of the original classes.

    Args:
        margin_quantiles: Of a held-out image's margin minus the margin of its class's mean. Empty before any task.
        threshold_increase: What the reference images have added to the threshold.
        reference_mean: The mean feature of the reference images. Empty without them.
        reference_covariance: Their covariance. Empty without them.
    """

    margin_quantiles: Tensor = field(default_factory=_create_empty)
    threshold_increase: Tensor = field(default_factory=lambda: torch.zeros(()))
    reference_mean: Tensor = field(default_factory=_create_empty)
    reference_covariance: Tensor = field(default_factory=_create_empty)

    @property
    def has_reference(self) -> bool:
        """Whether a task has been given reference images."""
        return len(self.reference_mean) > 0

    def fit(
        self, head: HeadWeights, statistics: ClassStatistics, features: Tensor, labels: Tensor, reference: Tensor | None
    ) -> Self:
        """Return the state after a task.

        Args:
            head: A head whose first rows are the original ones.
            statistics: The statistics with the task's images.
            features: The features of a sample of those images, on the CPU.
            labels: Their classes, on the CPU.
            reference: The features of at least `2 * FOLD_COUNT` images of the original classes, on the CPU.
        """
        state = self if reference is None else self._replace_reference(reference)
        rows = _NewRows(state, head, statistics)
        selected = select_held_out_rows(statistics, labels)
        residuals = rows.compute_margin_residuals(features[selected], labels[selected] - statistics.original_count)
        quantiles = residuals.cpu().quantile((torch.arange(QUANTILE_COUNT) + 0.5) / QUANTILE_COUNT)
        if len(self.margin_quantiles):
            quantiles = quantiles.lerp(self.margin_quantiles, get_previous_weight(len(rows.bias), labels))
        state = replace(state, margin_quantiles=quantiles)
        if reference is None:
            return state
        # The rows reject the reference images that they were fitted on more surely than other old images.
        margins = []
        for fold in range(FOLD_COUNT):
            is_held_out = torch.arange(len(reference)) % FOLD_COUNT == fold
            rows = _NewRows(state._replace_reference(reference[~is_held_out]), head, statistics)
            margins.append(rows.compute_top_margins(reference[is_held_out]).cpu() - state._find_threshold(rows))
        # The sample's plain quantile covers fewer unseen images, so this is the level of split conformal prediction.
        level = min(RETAINED_SHARE * (1 + 1 / len(reference)), 1)
        return replace(state, threshold_increase=torch.cat(margins).quantile(level).clamp(min=0))

    def _replace_reference(self, features: Tensor) -> Self:
        return replace(self, reference_mean=features.mean(0), reference_covariance=features.T.cov())

    def solve_head(self, head: HeadWeights, statistics: ClassStatistics, task_sizes: Sequence[int] = ()) -> HeadWeights:
        """Return a head with the original rows unchanged, and one row for each class that has statistics.

        Args:
            head: A head whose first rows are the original ones.
            statistics: The statistics that `fit` was given, or an edit of them.
            task_sizes: The number of classes of each task. Default: all added classes are of one task.
        """
        rows = _NewRows(self, head, statistics)
        weight, bias = rows.original_head
        indices = torch.arange(len(rows.bias))
        threshold = self._find_threshold(rows) + self.threshold_increase
        thresholds = torch.maximum(threshold, self._simulate_threshold(rows, indices)).repeat(len(indices))
        # Each task may have its own source. Only its own rows get its threshold, or it would reject earlier classes.
        if task_sizes and not self.has_reference:
            for labels in (torch.arange(sum(task_sizes)) - statistics.original_count).split(list(task_sizes)):
                task_indices = labels[labels >= 0]
                if 0 < len(task_indices) < len(indices):
                    thresholds[task_indices] = thresholds[task_indices].maximum(
                        self._simulate_threshold(rows, task_indices)
                    )
        return torch.cat([weight, rows.weight]), torch.cat([bias, rows.bias - thresholds.to(rows.bias)])

    def _find_threshold(self, rows: "_NewRows") -> Tensor:
        return (rows.mean_margins.cpu()[:, None] + self.margin_quantiles).quantile(MISSED_SHARE)

    def _simulate_threshold(self, rows: "_NewRows", indices: Tensor) -> Tensor:
        """Return the threshold of the rows `indices`, for a Gaussian of the reference images or of the rows' source."""
        means = rows.added.means[indices]
        if self.has_reference:
            mean, covariance = self.reference_mean.to(means), self.reference_covariance.to(means)
        else:
            mean = means.mean().lerp(means.mean(0), 1 - 1 / (1 + SOURCE_VARIANCE_RATIO * len(means)))
            covariance = SIMULATED_SPREAD**2 * rows.added.scatter / max(rows.added.degrees_of_freedom, 1)
        variance = covariance.diagonal().mean() + 1e-12
        covariance = (1 - SIMULATED_SHRINKAGE) * covariance
        covariance.diagonal().add_(SIMULATED_SHRINKAGE * variance)
        # The seed is fixed, so that the head depends only on the stored state.
        noise = torch.randn(SIMULATED_COUNT, len(mean), generator=torch.Generator().manual_seed(0))
        features = mean + noise.to(mean) @ torch.linalg.cholesky(covariance).T
        return rows.compute_top_margins(features, indices).cpu().quantile(RETAINED_SHARE)


class _NewRows:
    """The new rows before the threshold."""

    def __init__(self, extension: Extension, head: HeadWeights, statistics: ClassStatistics) -> None:
        self.original_head = head[0][: statistics.original_count], head[1][: statistics.original_count]
        self.added = statistics.select_added_classes()
        means = self.added.means
        original_mean, covariance, scatter_weight = self._model_original_classes(extension)
        self._metric = MahalanobisMetric(torch.cat([means, original_mean[None]]), covariance, scatter_weight)

        # With these rows added, an old image that excites them does not favor the new classes.
        original_logits = linear(means, *self.original_head)
        responses = original_logits.softmax(1).mean(0)
        self._shared_row = responses[None] @ self.original_head[0], responses[None] @ self.original_head[1]
        directions = torch.linalg.solve(covariance, (means - original_mean).T).T / TEMPERATURE
        self.weight = directions + self._shared_row[0]
        self.bias = self._shared_row[1] - (directions * (means + original_mean) / 2).sum(1)
        self.mean_margins = (self.weight * means).sum(1) + self.bias - original_logits.amax(1)

    def _model_original_classes(self, extension: Extension) -> tuple[Tensor, Tensor, float]:
        """Return the mean of their images, the covariance of the discriminant, and the scatter's weight in it."""
        means, scatter = self.added.means, self.added.scatter
        scatter_weight = (1 - SHRINKAGE) / max(self.added.degrees_of_freedom, 1)
        covariance = scatter_weight * scatter
        variance = covariance.diagonal().mean() / (1 - SHRINKAGE) + 1e-4 * means.square().mean() + 1e-12
        new_mean_weight = NEW_MEAN_WEIGHT if extension.has_reference else 1
        mean = means.mean().lerp(means.mean(0), new_mean_weight * (1 - 1 / len(means)))
        if extension.has_reference:
            mean = mean.lerp(extension.reference_mean.to(mean), REFERENCE_MEAN_WEIGHT)
            covariance = (covariance + (1 - SHRINKAGE) * extension.reference_covariance.to(covariance)) / 2
            scatter_weight /= 2
        centered_rows = self.original_head[0] - self.original_head[0].mean(0)
        gram = centered_rows.T @ centered_rows
        # Adding 1 to every entry discounts the features' overall level, whose old mean is only assumed.
        prior = ORIGINAL_ROW_VARIANCE * gram / gram.diagonal().mean().clamp(min=1e-12) + 1
        prior.diagonal().add_(SHRINKAGE)
        return mean, covariance + variance * prior, scatter_weight

    def compute_top_margins(self, features: Tensor, indices: Tensor | slice = slice(None)) -> Tensor:
        """Return each image's largest margin over the new rows `indices`."""
        features = features.to(self.weight)
        logits = linear(features, self.weight[indices], self.bias[indices])
        return logits.amax(1) - linear(features, *self.original_head).amax(1)

    def compute_margin_residuals(self, features: Tensor, labels: Tensor) -> Tensor:
        """Return each training image's leave-one-out margin, minus the margin of its class's mean."""
        features, labels = features.to(self.weight), labels.to(self.weight.device)
        distances = self._metric.compute_held_out_distances(features, labels, self.added.counts)
        logits = (distances[:, -1] - distances.gather(1, labels[:, None])[:, 0]) / (2 * TEMPERATURE)
        logits += linear(features, *self._shared_row)[:, 0]
        return logits - linear(features, *self.original_head).amax(1) - self.mean_margins[labels]


def check_extension_task(task: Task, original_names: list[str]) -> None:
    """Raise `InputError` unless a task has images to fit the threshold on, and warn of those that it will skip.

    Args:
        task: A task for an extended classifier.
        original_names: The classes of the original checkpoint.
    """
    skipped_names = [original_names[label] for label in task.known_labels if label < len(original_names)]
    if not (np.bincount(task.train.labels)[len(original_names) :] >= MIN_CLASS_SIZE).any():
        raise InputError(
            f"Task {task.index} needs {MIN_CLASS_SIZE} or more training images of a class that the original "
            "checkpoint does not have. Add images, or use `hf-cflat train` to replace its classes."
        )
    if skipped_names:
        logger.warning(
            f"Skipped the training images of {format_name_sample(skipped_names)}: the original checkpoint's classes "
            "keep their weights. To learn one again, first drop it with `hf-cflat edit --remove`."
        )
