"""The temperature of an LDA head and the threshold for unknown images, both fitted by leave-one-out."""

from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy, normalize

from hf_cflat.methods.class_statistics import ClassStatistics
from hf_cflat.methods.mahalanobis import MahalanobisMetric

TEMPERATURES = [10 ** (index / 32) for index in range(65)]
"""From 1 to 100. Stored losses follow this grid, so it must never change."""
MAX_IMAGE_COUNT = 1_000
OLD_CLASS_WEIGHT = 0.5
"""The weight of an old class's stored estimate, relative to that of a class with images in the task."""
UNKNOWN_THRESHOLD = 0.95
_MIN_DISTANCE = _MIN_VARIANCE = 1e-6


def select_held_out_rows(statistics: ClassStatistics, labels: Tensor, mask: Tensor | None = None) -> Tensor:
    """Return the evenly spaced indices of at most `MAX_IMAGE_COUNT` images whose class has another image.

    Args:
        statistics: Statistics that include the images.
        labels: The class of each image, on the CPU.
        mask: The images to select from. Default: all.
    """
    is_usable = statistics.counts.cpu()[labels] > 1
    rows = (is_usable if mask is None else is_usable & mask).nonzero()[:, 0]
    rows = rows[labels[rows].argsort(stable=True)]
    return rows[torch.linspace(0, len(rows) - 1, min(len(rows), MAX_IMAGE_COUNT)).round().long()]


def get_previous_weight(class_count: int, labels: Tensor) -> float:
    """Return the weight of a stored estimate in its average with the estimate from a task's images.

    Args:
        class_count: The number of classes, with the task's.
        labels: The class of each of the task's images.
    """
    present_count = len(labels.unique())
    previous_weight = OLD_CLASS_WEIGHT * max(class_count - present_count, present_count)
    return previous_weight / (previous_weight + present_count)


@dataclass(frozen=True)
class Calibration:
    """Running averages over the tasks. Their size depends on neither the classes nor the images.

    Args:
        losses: The held-out cross-entropy at each of `TEMPERATURES`.
        distance_mean: The mean of `UnknownDetector`'s log distance over held-out images of known classes.
        distance_variance: Its variance.
        shrinkage: The shrinkage of the head.
        feature_norm: The root-mean-square norm of a feature.
    """

    losses: Tensor
    distance_mean: Tensor
    distance_variance: Tensor
    shrinkage: Tensor
    feature_norm: Tensor

    @property
    def temperature(self) -> float:
        """The divisor of the LDA logits."""
        return TEMPERATURES[int(self.losses.argmin())]

    @classmethod
    def fit(
        cls,
        statistics: ClassStatistics,
        features: Tensor,
        labels: Tensor,
        is_validation: Tensor | None = None,
        previous: Self | None = None,
    ) -> Self | None:
        """Return the calibration after a task, or None if no class has ever had an image to hold out.

        Args:
            statistics: The statistics with the task's images.
            features: The features of a sample of those images, on the CPU.
            labels: Their classes, on the CPU.
            is_validation: If the backbone has trained on the sample, the images that it has not. They get half
                of the weight, since the others' losses are optimistic.
            previous: The calibration before the task.
        """
        shrinkage, counts = statistics.estimate_shrinkage(), statistics.counts
        squared_norm = statistics.means.square().sum(1).mean() + statistics.scatter.trace() / counts.sum()
        geometry = {"shrinkage": torch.tensor(shrinkage), "feature_norm": squared_norm.sqrt().cpu()}
        rows = select_held_out_rows(statistics, labels)
        if not len(rows):
            return previous and replace(previous, **geometry)
        metric = MahalanobisMetric.from_statistics(statistics, shrinkage)

        def compute_losses(rows: Tensor) -> Tensor:
            targets = labels[rows].to(counts.device)
            distances = metric.compute_held_out_distances(features[rows], targets, counts)
            return torch.stack([cross_entropy(distances / (-2 * value), targets) for value in TEMPERATURES]).cpu()

        losses = compute_losses(rows)
        if is_validation is not None:
            losses = (losses + compute_losses(select_held_out_rows(statistics, labels, is_validation))) / 2
        queries = normalize(features[rows]) * geometry["feature_norm"]
        metric = MahalanobisMetric.from_statistics(statistics, shrinkage, scales_means=False)
        distances = metric.compute_held_out_distances(features[rows], labels[rows].to(counts.device), counts, queries)
        variance, mean = torch.var_mean(_compute_min_log_distance(distances), correction=0)
        if previous:
            weight = get_previous_weight(len(counts), labels)
            losses = losses.lerp(previous.losses, weight)
            variance = variance.lerp(previous.distance_variance, weight)
            variance += weight * (1 - weight) * (mean - previous.distance_mean).square()
            mean = mean.lerp(previous.distance_mean, weight)
        return cls(losses, mean, variance, **geometry)


class UnknownDetector:
    """Scores an image by its Mahalanobis distance to the nearest class mean.

    Features are first scaled to one norm. Otherwise those of unfamiliar images, which are short in a ResNet, would
    be near every class.

    Args:
        statistics: The class statistics, on the device to compute on.
        calibration: The calibration of the same task.
    """

    def __init__(self, statistics: ClassStatistics, calibration: Calibration) -> None:
        self._metric = MahalanobisMetric.from_statistics(statistics, float(calibration.shrinkage), scales_means=False)
        self._calibration = calibration

    def compute_scores(self, features: Tensor) -> Tensor:
        """Return, on the CPU, the estimated share of known classes' images that are nearer to a class than each image.

        Args:
            features: One row per image.
        """
        calibration = self._calibration
        distances = self._metric.compute_distances(normalize(features) * float(calibration.feature_norm))
        deviations = _compute_min_log_distance(distances).double() - calibration.distance_mean
        return torch.special.ndtr(deviations / calibration.distance_variance.clamp(min=_MIN_VARIANCE).sqrt())


def _compute_min_log_distance(distances: Tensor) -> Tensor:
    return distances.amin(1).clamp(min=_MIN_DISTANCE).log().cpu()
