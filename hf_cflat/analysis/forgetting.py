"""The drop of each class's accuracy from its best value, and in one task."""

from collections import defaultdict
from typing import NamedTuple

from hf_cflat.formats.checks import ClassComparison
from hf_cflat.formats.results import Results


class Measurement(NamedTuple):
    """A class's accuracy after one task.

    Args:
        accuracy: In percent.
        task_index: The task after which it was measured.
    """

    accuracy: float
    task_index: int


class ClassDrop(NamedTuple):
    """A class's best and latest measurements.

    Args:
        name: The class's name.
        best: The first measurement with the highest accuracy.
        last: The latest measurement.
    """

    name: str
    best: Measurement
    last: Measurement

    @property
    def points(self) -> float:
        """The drop in percentage points."""
        return self.best.accuracy - self.last.accuracy


def compute_class_drops(results: Results) -> list[ClassDrop]:
    """Return the classes that were measured more than once, with the largest drop first.

    Args:
        results: The run's results.
    """
    measurements = defaultdict(list)
    for task_index, class_accuracies in enumerate(results.class_accuracies or []):
        for label, accuracy in enumerate(class_accuracies or []):
            if accuracy is not None:
                measurements[label].append(Measurement(accuracy, task_index))
    drops = [
        ClassDrop(results.config.class_order[label], max(series, key=lambda item: item.accuracy), series[-1])
        for label, series in sorted(measurements.items())
        if len(series) > 1
    ]
    return sorted(drops, key=lambda drop: -drop.points)


def compare_class_accuracies(results: Results, task_index: int) -> list[ClassComparison]:
    """Return the classes that were measured both just before and just after a task, with the largest drop first.

    Args:
        results: The run's results.
        task_index: The task.
    """
    if not task_index or not results.class_accuracies:
        return []
    rows = (row or [] for row in results.class_accuracies[task_index - 1 : task_index + 1])
    comparisons = [
        ClassComparison(name=name, before=before, after=after)
        for name, before, after in zip(results.config.class_order, *rows, strict=False)
        if before is not None and after is not None
    ]
    return sorted(comparisons, key=lambda entry: entry.after - entry.before)
