"""The division of a task's training images for `damped_lda`."""

import math
from typing import NamedTuple, Self

import numpy as np
import torch

VALIDATION_FRACTION = 0.1
MAX_VALIDATION_SIZE = 1_000
MAX_SAMPLE_SIZE = 10_000
MIN_VALIDATED_CLASS_SIZE = 3
"""A smaller class has no validation image."""


class TaskSample(NamedTuple):
    """Row masks of a task's images. Both are stratified by class, and bounded in size up to one row per class.

    Args:
        is_validation: The images that the backbone does not train on, and that decide whether its update is accepted.
        is_sampled: The images that are encoded both before and after training. They include the validation images.
    """

    is_validation: np.ndarray
    is_sampled: np.ndarray

    @classmethod
    def draw(cls, labels: np.ndarray, generator: torch.Generator) -> Self:
        """Draw the masks at random. Every class has a sampled image that is not a validation image.

        Args:
            labels: The class of each image.
            generator: The source of randomness.
        """
        _, indices, counts = np.unique(labels, return_inverse=True, return_counts=True)
        order = np.lexsort((torch.randperm(len(labels), generator=generator).numpy(), indices))
        rank_in_class = np.empty_like(order)
        rank_in_class[order] = np.arange(len(order)) - np.repeat(counts.cumsum() - counts, counts)

        max_validation_count = math.ceil(MAX_VALIDATION_SIZE / len(counts))
        validation_counts = np.floor(VALIDATION_FRACTION * counts).clip(1, max_validation_count)
        validation_counts[counts < MIN_VALIDATED_CLASS_SIZE] = 0
        sample_counts = validation_counts + math.ceil(MAX_SAMPLE_SIZE / len(counts))
        return cls(rank_in_class < validation_counts[indices], rank_in_class < sample_counts[indices])
