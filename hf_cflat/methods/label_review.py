"""Finding a task's mislabeled images, and its new classes that collide with old ones."""

import math
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import linear

from hf_cflat.methods.calibration import MAX_IMAGE_COUNT, Calibration
from hf_cflat.methods.class_statistics import ClassStatistics, HeadWeights
from hf_cflat.methods.mahalanobis import MahalanobisMetric

MIN_MISLABEL_ODDS = 50.0
"""An image is suspect if another class is this many times as probable as its own."""
MIN_ORIGINAL_PROBABILITY = 0.5


class LabelReview(NamedTuple):
    """How a task's images are classified by a model that has not trained on them. All tensors are on the CPU.

    Args:
        predictions: The most probable class of each image.
        log_odds: The log of that class's probability over the probability of the image's own class.
        nearest_labels: `predictions`, except where an extended checkpoint is confident of one of its own classes.
    """

    predictions: Tensor
    log_odds: Tensor
    nearest_labels: Tensor

    def find_suspect_rows(self) -> list[int]:
        """Return the indices of the images that are probably mislabeled, most suspect first."""
        order = self.log_odds.argsort(descending=True, stable=True)
        return order[self.log_odds[order] > math.log(MIN_MISLABEL_ODDS)].tolist()


def review_labels(
    statistics: ClassStatistics, calibration: Calibration | None, head: HeadWeights, features: Tensor, labels: Tensor
) -> LabelReview:
    """Classify each image of a task by LDA on all other images. The only image of a class counts as correct.

    Args:
        statistics: The statistics before the task.
        calibration: The calibration before the task. Without one, it is fitted on these images.
        head: A head whose first rows are those of an extended checkpoint, if there is one.
        features: The task's features under the backbone before the task, which has not memorized their labels.
        labels: Their classes.
    """
    original_count = statistics.original_count
    added, added_labels = statistics.add_features(features, labels).select_added_classes(), labels - original_count
    predictions, log_odds = labels.clone(), torch.zeros(len(labels))
    calibration = calibration or Calibration.fit(added, features, added_labels)

    def update_rows(rows: Tensor, distances: Tensor, temperature: float) -> None:
        nearest = distances.min(1)
        own = distances.gather(1, added_labels[rows, None].to(distances.device))[:, 0]
        row_odds = (own - nearest.values).cpu() / (2 * temperature)
        is_larger = row_odds > log_odds[rows]
        log_odds[rows[is_larger]] = row_odds[is_larger]
        predictions[rows[is_larger]] = nearest.indices.cpu()[is_larger] + original_count

    if calibration:
        metric = MahalanobisMetric.from_statistics(added, added.estimate_shrinkage())
        for rows in (added.counts.cpu()[added_labels] > 1).nonzero()[:, 0].split(MAX_IMAGE_COUNT):
            targets = added_labels[rows].to(added.counts.device)
            distances = metric.compute_held_out_distances(features[rows], targets, added.counts)
            update_rows(rows, distances, calibration.temperature)
    is_known = labels < len(statistics.counts)
    if calibration and is_known.any():
        # A whole batch under one wrong label moves that class's mean, so known classes are also checked without it.
        previous = statistics.select_added_classes()
        metric = MahalanobisMetric.from_statistics(previous, previous.estimate_shrinkage())
        for rows in is_known.nonzero()[:, 0].split(MAX_IMAGE_COUNT):
            update_rows(rows, metric.compute_distances(features[rows]), calibration.temperature)
    if not original_count:
        return LabelReview(predictions, log_odds, predictions)
    weight, bias = (tensor[:original_count] for tensor in head)
    probabilities, original_labels = linear(features.to(weight), weight, bias).softmax(1).cpu().max(1)
    return LabelReview(
        predictions, log_odds, original_labels.where(probabilities > MIN_ORIGINAL_PROBABILITY, predictions)
    )
