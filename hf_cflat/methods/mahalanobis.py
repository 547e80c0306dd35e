"""Mahalanobis distances to class means, for new images and for training images as if they had been held out."""

from typing import Self

import torch
from torch import Tensor

from hf_cflat.methods.class_statistics import ClassStatistics


class MahalanobisMetric:
    """Squared distances to a set of means under one covariance.

    Args:
        means: One row per class.
        covariance: A positive definite matrix.
        scatter_weight: The coefficient of the training images' scatter in `covariance`.
        mean_factors: A column of factors for the offsets of the means from their center. Default: ones.
    """

    def __init__(
        self, means: Tensor, covariance: Tensor, scatter_weight: float, mean_factors: Tensor | None = None
    ) -> None:
        self.scatter_weight = scatter_weight
        self._factor = torch.linalg.cholesky(covariance)
        self._center = means.mean(0)
        self._mean_factors = means.new_ones(len(means), 1) if mean_factors is None else mean_factors
        self._whitened_means = self._mean_factors * self._whiten(means)

    @classmethod
    def from_statistics(cls, statistics: ClassStatistics, shrinkage: float, scales_means: bool = True) -> Self:
        """Return the metric of the LDA classifier, whose logits are minus half of these distances plus a drift offset.

        Args:
            statistics: The statistics of classes that all have images.
            shrinkage: See `ClassStatistics.compute_covariance`.
            scales_means: False measures to the sample means, without `ClassStatistics.compute_mean_factors`.
        """
        scatter_weight = (1 - shrinkage) / int(statistics.counts.sum())
        mean_factors = statistics.compute_mean_factors(shrinkage) if scales_means else None
        return cls(statistics.means, statistics.compute_covariance(shrinkage), scatter_weight, mean_factors)

    def compute_distances(self, features: Tensor) -> Tensor:
        """Return the squared distance of each feature to each mean.

        Args:
            features: One row per image.
        """
        return torch.cdist(self._whiten(features), self._whitened_means).square()

    def compute_held_out_distances(
        self, features: Tensor, labels: Tensor, counts: Tensor, queries: Tensor | None = None
    ) -> Tensor:
        """Return `compute_distances` with each image removed from its class's mean and from the scatter.

        The center and the means' factors stay fixed.

        Args:
            features: The features of training images, of classes with at least two.
            labels: Their classes, on the metric's device.
            counts: The number of images of each class.
            queries: The point to measure for each image. Default: its feature.
        """
        whitened = self._whiten(features)
        points = whitened if queries is None else self._whiten(queries)
        own_means, own_counts = self._whitened_means[labels], counts[labels, None].to(whitened)
        own_factors = self._mean_factors[labels]
        residuals = whitened - own_means / own_factors
        # Removing an image is a rank-one change of the covariance, whose inverse is Sherman and Morrison's.
        weights = self.scatter_weight * own_counts / (own_counts - 1)
        gains = weights / (1 - weights * residuals.square().sum(1, keepdim=True)).clamp(min=1e-6)
        projections = (points * residuals).sum(1, keepdim=True) - residuals @ self._whitened_means.T
        distances = torch.cdist(points, self._whitened_means).square() + gains * projections.square()
        offsets = points - own_means + own_factors * residuals / (own_counts - 1)
        own = offsets.square().sum(1, keepdim=True) + gains * (offsets * residuals).sum(1, keepdim=True).square()
        return distances.scatter(1, labels[:, None], own)

    def _whiten(self, features: Tensor) -> Tensor:
        offsets = features.to(self._center) - self._center
        return torch.linalg.solve_triangular(self._factor.T, offsets, upper=True, left=False)


def compute_margins(statistics: ClassStatistics, shrinkage: float, features: Tensor, labels: Tensor) -> Tensor:
    """Return each image's relative margin under LDA, from -1 to 1. It is positive if the image is classified correctly.

    It is `(other - own) / (other + own)`, for the squared Mahalanobis distances to the image's own class and to the
    nearest other class (Sato and Yamada, 1995). So it is comparable between feature spaces.

    Args:
        statistics: The statistics of at least two classes.
        shrinkage: See `ClassStatistics.compute_covariance`.
        features: One row per image.
        labels: The class of each image.
    """
    # The means' factors depend on whether the statistics have augmented views, which would bias a comparison.
    distances = MahalanobisMetric.from_statistics(statistics, shrinkage, scales_means=False).compute_distances(features)
    columns = labels.to(distances.device)[:, None]
    own = distances.gather(1, columns)[:, 0]
    other = distances.scatter(1, columns, torch.inf).amin(1)
    return (other - own) / (other + own).clamp(min=torch.finfo(own.dtype).tiny)
