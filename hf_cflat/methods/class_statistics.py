"""Class means and their pooled scatter, and the linear discriminant that they define."""

from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import torch
from torch import Tensor
from torch.nn.functional import pad

MIN_VARIANCE_RATIO = 1e-3
"""The least variance that is added to every direction, relative to the variance of the class means."""
MIN_SHRINKAGE, MAX_SHRINKAGE = 0.15, 0.85
MIN_SIGNAL_FRACTION = 0.1
"""The least share of the spread of the class means that is attributed to the classes, and not to sampling error."""
DRIFT_OFFSET_PER_FEATURE = 0.02
"""The logit offset of a class with a `drift_errors` of 1, divided by the feature width. Tuned on validation data."""

HeadWeights = tuple[Tensor, Tensor]
"""The weight and the bias of a linear head."""
LabelGroups = list[list[int]]
"""For each class after an edit, its labels before the edit, in ascending order."""


def sum_rows(rows: Tensor, groups: LabelGroups) -> Tensor:
    """Return one row for each group: the sum of its rows.

    Args:
        rows: One row per class.
        groups: The classes to add up.
    """
    sums = rows[[labels[0] for labels in groups]]
    for index, labels in enumerate(groups):
        if labels[1:]:
            sums[index] = rows[labels].sum(0)
    return sums


class Drift(NamedTuple):
    """A linear model of the change of the features between two backbones.

    Args:
        matrix: Predicts the new features as `features @ matrix`.
        error_covariance: The second moment of the prediction's error on a row that the fit has not seen.
    """

    matrix: Tensor
    error_covariance: Tensor


@dataclass(frozen=True)
class ClassStatistics:
    """Sufficient statistics for linear discriminant analysis (LDA). Their size does not depend on the image count.

    Args:
        counts: The number of images of each class, of shape `(classes,)`.
        means: The mean feature of each class, of shape `(classes, width)`.
        scatter: The sum over all images of `(x - mean)(x - mean)ᵀ`, of shape `(width, width)`.
        drift_errors: For each class, the share of its images' variance that is due to the errors of the drift
            corrections since they were added, from 0 to 1.
    """

    counts: Tensor
    means: Tensor
    scatter: Tensor
    drift_errors: Tensor

    @classmethod
    def create_empty(cls, width: int, class_count: int = 0) -> Self:
        """Return the statistics of no images.

        Args:
            width: The number of features of an image.
            class_count: The number of classes of a checkpoint that is to be extended.
        """
        counts = torch.zeros(class_count, dtype=torch.int64)
        return cls(counts, torch.zeros(class_count, width), torch.zeros(width, width), torch.zeros(class_count))

    @property
    def original_count(self) -> int:
        """The number of classes that an extended checkpoint came with. They have the first labels, and no images."""
        return int((self.counts == 0).sum())

    @property
    def degrees_of_freedom(self) -> int:
        """The number of independent terms in the scatter."""
        return int(self.counts.sum()) - len(self.counts)

    def to(self, device: torch.device | str, dtype: torch.dtype | None = None) -> Self:
        """Return the statistics on `device`, with all but the counts in `dtype` if it is given."""
        float_tensors = (tensor.to(device, dtype) for tensor in (self.means, self.scatter, self.drift_errors))
        return type(self)(self.counts.to(device), *float_tensors)

    def add_features(self, features: Tensor, labels: Tensor) -> Self:
        """Return the statistics with more images, of known or new classes. The order of the images has no effect.

        Args:
            features: One row per image, on the CPU.
            labels: The class of each image, on the CPU.
        """
        present_labels, indices, added_counts = labels.unique(return_inverse=True, return_counts=True)
        # On the CPU, because index_add_ is not deterministic on a GPU.
        sums = features.new_zeros(len(present_labels), features.shape[1]).index_add_(0, indices, features)
        added_means = sums / added_counts[:, None]
        residuals = (features - added_means[indices]).to(self.means)

        new_class_count = max(int(present_labels[-1]) + 1 - len(self.counts), 0)
        counts = pad(self.counts, (0, new_class_count))
        means = pad(self.means, (0, 0, 0, new_class_count))
        drift_errors = pad(self.drift_errors, (0, new_class_count))
        present_labels, added_counts = present_labels.to(counts.device), added_counts.to(counts.device)

        # The pairwise update of Chan, Golub and LeVeque (1979).
        previous_counts = counts[present_labels]
        added_fractions = (added_counts.to(means) / (previous_counts + added_counts))[:, None]
        differences = added_means.to(means) - means[present_labels]
        between_scatter = differences.T @ (differences * added_fractions * previous_counts[:, None])
        counts[present_labels] += added_counts
        means[present_labels] += added_fractions * differences
        drift_errors[present_labels] *= 1 - added_fractions[:, 0]
        return type(self)(counts, means, self.scatter + residuals.T @ residuals + between_scatter, drift_errors)

    def select_added_classes(self) -> Self:
        """Return the statistics without the first `original_count` classes."""
        rows = slice(self.original_count, None)
        return type(self)(self.counts[rows], self.means[rows], self.scatter, self.drift_errors[rows])

    def regroup_classes(self, groups: LabelGroups) -> Self:
        """Return the statistics after classes are merged, which is exact, or removed, which keeps the covariance.

        Args:
            groups: The classes to keep. Those in one group are merged.
        """
        counts = sum_rows(self.counts, groups)
        means = self.means[[labels[0] for labels in groups]]
        scatter = self.scatter * (counts.sum() / self.counts.sum().clamp(min=1))
        for index, labels in enumerate(groups):
            if labels[1:]:
                weights = self.counts[labels, None].to(means)
                means[index] = (weights * self.means[labels]).sum(0) / weights.sum()
                offsets = self.means[labels] - means[index]
                scatter += offsets.T @ (weights * offsets)
        drift_errors = sum_rows(self.counts * self.drift_errors, groups) / counts.clamp(min=1)
        return type(self)(counts, means, scatter, drift_errors)

    def apply_drift(self, drift: Drift) -> Self:
        """Return the expected statistics of the same images under the new backbone.

        The drift's error adds to the scatter, so the head relies less on directions in which the means are uncertain.
        """
        scatter = drift.matrix.T @ self.scatter @ drift.matrix + self.counts.sum() * drift.error_covariance
        corrected = replace(self, means=self.means @ drift.matrix, scatter=scatter)
        if not len(self.counts):
            return corrected
        covariance = corrected.compute_covariance(self.estimate_shrinkage())
        # solve_ex does not raise for the NaN of a diverged update, which the caller then rejects.
        error_share = torch.linalg.solve_ex(covariance, drift.error_covariance).result.diagonal().mean().clamp(max=1)
        return replace(corrected, drift_errors=self.drift_errors + error_share * (1 - self.drift_errors))

    def compute_spread(self) -> float:
        """Return the root-mean-square distance of a feature from its class's mean."""
        return (self.scatter.trace() / max(self.degrees_of_freedom, 1)).sqrt().item()

    def estimate_shrinkage(self) -> float:
        """Return a shrinkage that falls as the scatter's degrees of freedom outgrow the feature width.

        Estimators that minimize the covariance's error, such as OAS, shrink too little for classification: the
        inverse covariance also amplifies the errors of the means.
        """
        width = len(self.scatter)
        return MIN_SHRINKAGE + (MAX_SHRINKAGE - MIN_SHRINKAGE) * width / (width + self.degrees_of_freedom)

    def compute_covariance(self, shrinkage: float) -> Tensor:
        """Return the within-class covariance, positive definite even if every class has one image.

        Args:
            shrinkage: The weight of the isotropic covariance of equal trace, from 0 to 1, as in scikit-learn.
        """
        covariance = self.scatter / self.counts.sum()
        isotropic_variance = shrinkage * covariance.diagonal().mean()
        min_variance = MIN_VARIANCE_RATIO * self.means.var(0, correction=0).mean() + torch.finfo(torch.float32).eps
        covariance = (1 - shrinkage) * covariance
        covariance.diagonal().add_(torch.maximum(isotropic_variance, min_variance))
        return covariance

    def compute_mean_factors(self, shrinkage: float) -> Tensor:
        """Return a column of factors for the offsets of the class means from their center. The largest class has 1.

        Sampling error lengthens a small class's offset, so that hardly any image is nearest to it. The factors give
        all offsets the same expected Mahalanobis length.

        Args:
            shrinkage: See `compute_covariance`.
        """
        precision = torch.linalg.inv(self.compute_covariance(shrinkage))
        offsets = self.means - self.means.mean(0)
        squared_length = ((offsets @ precision) * offsets).sum(1).mean()
        image_count, degrees_of_freedom = self.counts.sum(), max(self.degrees_of_freedom, 1)
        residual_variance = (precision * self.scatter).sum() / degrees_of_freedom
        # The covariance is fitted to these residuals, so they are shorter than those of unseen images. Such a residual
        # is longest where only the isotropic part covers it. Augmented views can push the leverage past that bound.
        leverage = (1 - shrinkage) * residual_variance / image_count
        max_variance = len(self.scatter) * image_count / (shrinkage * degrees_of_freedom)
        error_variances = (residual_variance / (1 - leverage).clamp(min=1e-6)).minimum(max_variance) / self.counts
        signal_variance = torch.maximum(squared_length - error_variances.mean(), MIN_SIGNAL_FRACTION * squared_length)
        variances = signal_variance + error_variances + torch.finfo(torch.float32).eps
        return (variances.min() / variances).sqrt()[:, None]

    def solve_head(self, shrinkage: float) -> HeadWeights:
        """Return the weight and the bias of the LDA classifier with equal class priors, after `compute_mean_factors`.

        The error of a drift correction moves an old class's mean away from its images, so that they are assigned to
        newer classes. An offset in proportion to `drift_errors` compensates for that.

        Args:
            shrinkage: See `compute_covariance`.
        """
        # Centering adds the same term to every logit, and keeps the logits small enough for fp32.
        center = self.means.mean(0)
        offsets = self.compute_mean_factors(shrinkage) * (self.means - center)
        weight = torch.linalg.solve(self.compute_covariance(shrinkage), offsets.T).T
        bias = -(weight * (center + offsets / 2)).sum(1)
        return weight, bias + DRIFT_OFFSET_PER_FEATURE * len(self.scatter) * self.drift_errors


def fit_drift(before: Tensor, after: Tensor, ridge: float) -> Drift:
    """Return the matrix `A` that minimizes `‖before @ A - after‖² + λ‖A - I‖²`, and its leave-one-out error.

    Args:
        before: The features of some images under the previous backbone, one row per image.
        after: The features of the same images under the new backbone.
        ridge: λ, in units of the mean eigenvalue of `beforeᵀ before`.
    """
    gram = before.T @ before
    identity = torch.eye(len(gram), dtype=gram.dtype, device=gram.device)
    penalty = ridge * gram.diagonal().mean() + torch.finfo(torch.float32).eps
    pseudoinverse = torch.linalg.solve(gram + penalty * identity, before.T)
    matrix = identity + pseudoinverse @ (after - before)
    leverages = (before * pseudoinverse.T).sum(1, keepdim=True)
    errors = (after - before @ matrix) / (1 - leverages)
    return Drift(matrix, errors.T @ errors / len(errors))
