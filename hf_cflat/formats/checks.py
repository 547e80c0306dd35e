"""What a task's record says about the quality of the update. Accuracies and probabilities are in percent."""

from collections.abc import Sequence

from hf_cflat.formats.base import Count, NonNegative, Percent, StoredModel


class Confusion(StoredModel):
    """The images of one class that are predicted as another.

    Args:
        label: The class of the images.
        predicted_label: The class that they are predicted as.
        share: Their share of the images of `label`.
        image_count: Their number.
    """

    label: str
    predicted_label: str
    share: Percent
    image_count: Count


class ReliabilityBin(StoredModel):
    """The predictions whose top probability is in one interval.

    Args:
        confidence: Their mean top probability.
        accuracy: Their accuracy.
        image_count: Their number.
    """

    confidence: Percent
    accuracy: Percent
    image_count: Count


def compute_calibration_error(bins: Sequence[ReliabilityBin]) -> float:
    """Return the expected calibration error, from 0 to 1.

    Args:
        bins: The bins of at least one prediction.
    """
    total_gap = sum(entry.image_count * abs(entry.confidence - entry.accuracy) for entry in bins)
    return total_gap / max(sum(entry.image_count for entry in bins), 1) / 100


class ClassComparison(StoredModel):
    """One class's accuracy on the `regression_dataset`.

    Args:
        name: The class.
        before: The accuracy of the model that `learn` started from.
        after: The accuracy after the task.
    """

    name: str
    before: Percent
    after: Percent


class RegressionCheck(StoredModel):
    """The old classes' accuracy on the `regression_dataset`.

    Args:
        before: The accuracy of the model that `learn` started from.
        after: The accuracy after the task.
        image_count: The number of scored images.
        max_accuracy_drop: The limit on `before - after`, if the user set one.
        failed: Whether the drop exceeds that limit.
        classes: The classes that have images, with the largest drop first.
        confusions: The most frequent errors after the task.
        reliability: The reliability diagram after the task.
    """

    before: Percent
    after: Percent
    image_count: Count
    max_accuracy_drop: NonNegative | None = None
    failed: bool = False
    classes: list[ClassComparison]
    confusions: list[Confusion]
    reliability: list[ReliabilityBin]
