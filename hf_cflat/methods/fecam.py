"""FeCAM: a feature covariance-aware metric."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import normalize

from hf_cflat.data import LabeledImages
from hf_cflat.data.chunks import chunk_by_class
from hf_cflat.methods.adapted import AdaptedClassifier, FirstTaskAdapterMethod
from hf_cflat.methods.base import Encode, register_method
from hf_cflat.models import Output
from hf_cflat.models.heads import disable_autocast
from hf_cflat.validation import COUNT, POSITIVE, check_ranges

VARIANCE_FLOOR = 1e-12
"""Gives a class without variance, such as a class of one image, the identity as its correlation matrix."""


@dataclass
class CovarianceOptions:
    """The options of FeCAM.

    Args:
        shrinkage: γ₁, the multiple of a class's mean variance that is added to the diagonal of its covariance.
        train_adapters: Whether adapters are trained on the first task. Otherwise the features are the checkpoint's.
        adapter_width: The bottleneck width of an adapter.
    """

    shrinkage: float = 1.0
    train_adapters: bool = True
    adapter_width: int = 64

    def __post_init__(self) -> None:
        check_ranges(self, shrinkage=POSITIVE, adapter_width=COUNT)


class MahalanobisClassifier(AdaptedClassifier):
    """Scores a class by minus the squared Mahalanobis distance to its mean, which is its row of `head.weight`."""

    whitening_matrices: Tensor
    """Classes × width × width. For each class a matrix W, such that WWᵀ is the inverse of its correlation matrix."""

    def expand_for_task(self, generator: torch.Generator, head_generator: torch.Generator | None) -> None:
        width = self.backbone.width
        if len(self.task_sizes) == 1:
            self.add_adapters(generator)
            self.register_buffer("whitening_matrices", torch.zeros(0, width, width))
        new_matrices = self.whitening_matrices.new_zeros(self.task_sizes[-1], width, width)
        self.whitening_matrices = torch.cat([self.whitening_matrices, new_matrices])
        self.expand_solved_head(width)

    def classify(self, frozen_features: list[Tensor], pixel_values: Tensor) -> Output:
        return Output(frozen_features[0], -self._compute_distances(frozen_features[0]))

    @disable_autocast
    def _compute_distances(self, features: Tensor) -> Tensor:
        offsets = normalize(features) - self.head.weight[:, None]
        return (offsets @ self.whitening_matrices).square().sum(2).T.contiguous()


def compute_whitening_matrix(features: Tensor, shrinkage: float) -> Tensor:
    """Return W, such that WWᵀ inverts the features' covariance after shrinkage and normalization to a unit diagonal.

    Args:
        features: One row for each image of a class.
        shrinkage: The multiple of the mean variance that is added to the diagonal.
    """
    residuals = features - features.mean(0)
    covariance = residuals.T @ residuals / max(len(features) - 1, 1)
    variances = covariance.diagonal()
    variances += shrinkage * variances.mean() + VARIANCE_FLOOR
    factor = torch.linalg.cholesky(covariance / variances.outer(variances).sqrt())
    return torch.linalg.solve_triangular(factor.T, torch.eye(len(factor)).to(factor), upper=True)


@register_method("fecam")
class FeCAM(FirstTaskAdapterMethod):
    """The nearest class mean, under a covariance for each class, of frozen features (Goswami et al., NeurIPS 2023).

    Features have unit norm, and no Tukey transform. Each class adds 4 × width² bytes to the model.
    """

    model_class = MahalanobisClassifier
    options_class = CovarianceOptions

    def training_images(self) -> LabeledImages | None:
        return super().training_images() if self.options.train_adapters else None

    @torch.no_grad()
    def end_task(self, encode: Encode) -> None:
        super().end_task(encode)
        for chunk in chunk_by_class(self.task.train, 0):
            features = normalize(encode(chunk).to(self.device).double())
            for label in np.unique(chunk.labels).tolist():
                class_features = features[chunk.labels == label]
                self.model.head.weight[label] = class_features.mean(0)
                self.model.whitening_matrices[label] = compute_whitening_matrix(class_features, self.options.shrinkage)
