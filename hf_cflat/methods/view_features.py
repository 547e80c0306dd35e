"""The features of images under the test transform and under augmentation.

Training memorizes the test views of a task's images. Class means from those views alone describe unseen images badly,
and a drift that is fitted to them does not hold for the old classes.
"""

from dataclasses import replace
from typing import NamedTuple, Self

import torch
from torch import Tensor

from hf_cflat.data import LabeledImages
from hf_cflat.methods.base import Encode
from hf_cflat.methods.class_statistics import ClassStatistics

AUGMENTED_VIEWS_PER_IMAGE = 4
MAX_AUGMENTED_VIEW_COUNT = 1_000


class ViewFeatures(NamedTuple):
    """The features of several views of each image, on the CPU.

    Args:
        features: One row per view. The first rows are the test views, in the order of the images.
        image_indices: The image of each view.
        labels: The class of each image.
    """

    features: Tensor
    image_indices: Tensor
    labels: Tensor

    @classmethod
    def compute(cls, encode: Encode, images: LabeledImages, is_augmented: bool) -> Self:
        """Encode the images. Every call on the same images encodes the same views.

        Args:
            encode: The encoder.
            images: The images.
            is_augmented: Whether to add augmented views, which are spread evenly over the classes' images.
        """
        features, image_indices, labels = encode(images), torch.arange(len(images)), torch.from_numpy(images.labels)
        if is_augmented:
            view_count = min(AUGMENTED_VIEWS_PER_IMAGE * len(images), MAX_AUGMENTED_VIEW_COUNT)
            rows = labels.argsort(stable=True)[torch.arange(view_count) * len(images) // view_count]
            features = torch.cat([features, encode(images.select(rows.numpy()), is_augmented=True)])
            image_indices = torch.cat([image_indices, rows])
        return cls(features, image_indices, labels)

    @property
    def test_features(self) -> Tensor:
        """The feature of each image under the test transform."""
        return self.features[: len(self.labels)]

    def select_test_views(self) -> Self:
        """Return the features without the augmented views."""
        return type(self)(self.test_features, self.image_indices[: len(self.labels)], self.labels)

    def select_images(self, mask: Tensor) -> Self:
        """Return the views of some images.

        Args:
            mask: One value per image.
        """
        is_kept = mask[self.image_indices]
        return type(self)(self.features[is_kept], (mask.cumsum(0) - 1)[self.image_indices[is_kept]], self.labels[mask])

    def add_to_statistics(self, statistics: ClassStatistics) -> ClassStatistics:
        """Return the statistics with these images. Each counts once, and its views share its weight equally.

        Args:
            statistics: The statistics of other images.
        """
        weights = 1 / self.image_indices.bincount()[self.image_indices, None].to(self.features)
        image_means = torch.zeros_like(self.test_features).index_add_(0, self.image_indices, weights * self.features)
        residuals = (weights.sqrt() * (self.features - image_means[self.image_indices])).to(statistics.scatter)
        statistics = statistics.add_features(image_means, self.labels)
        return replace(statistics, scatter=statistics.scatter + residuals.T @ residuals)
