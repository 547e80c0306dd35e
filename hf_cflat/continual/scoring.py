"""Accuracy, forgetting, confusions and reliability, from predictions. All are in percent."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from hf_cflat.formats.checks import Confusion, ReliabilityBin
from hf_cflat.formats.results import compute_balanced_accuracy

RELIABILITY_BIN_COUNT = 10


def compute_task_accuracy(
    predictions: np.ndarray, labels: np.ndarray, task_sizes: Sequence[int], tasks: ArrayLike | None = None
) -> dict[str, Any]:
    """Return top-1 `accuracy`, `balanced_accuracy`, `task_accuracies` and `class_accuracies`.

    Args:
        predictions: Each image's predicted label.
        labels: Each image's true label.
        task_sizes: The number of classes that each task added.
        tasks: Each image's task index. Defaults to the task that added its class.
    """
    is_correct = predictions == labels
    task_indices = np.searchsorted(np.cumsum(task_sizes), labels, side="right") if tasks is None else tasks
    class_accuracies = _compute_group_accuracies(is_correct, labels, sum(task_sizes))
    return {
        "accuracy": float(100 * is_correct.mean()),
        "balanced_accuracy": compute_balanced_accuracy(class_accuracies),
        "task_accuracies": _compute_group_accuracies(is_correct, task_indices, len(task_sizes)),
        "class_accuracies": class_accuracies,
    }


def _compute_group_accuracies(is_correct: np.ndarray, groups: ArrayLike, group_count: int) -> list[float | None]:
    """Return the accuracy in each of the first `group_count` groups, or None for a group without images."""
    correct_counts = np.bincount(groups, is_correct, group_count)[:group_count]
    sizes = np.bincount(groups, minlength=group_count)[:group_count]
    return [float(100 * count / size) if size else None for count, size in zip(correct_counts, sizes, strict=True)]


def compute_continual_accuracy(accuracies: list[Any], matrix: list[list[Any]]) -> dict[str, Any]:
    """Return Avg, Last and forgetting. A metric that depends on an accuracy of None is None too.

    Args:
        accuracies: The accuracy after each task.
        matrix: The `task_accuracies` after each task.
    """
    measured_tasks = [task for task, accuracy in enumerate(matrix[-1][:-1]) if accuracy is not None]
    drops = [max(row[task] or 0 for row in matrix[task:]) - matrix[-1][task] for task in measured_tasks]
    return {
        "average_accuracy": None if None in accuracies else float(np.mean(accuracies)),
        "last_accuracy": accuracies[-1],
        "forgetting": float(np.mean(drops)) if drops and accuracies[-1] is not None else None,
        "accuracies": accuracies,
        "accuracy_matrix": matrix,
    }


def find_confusions(
    predictions: np.ndarray, labels: np.ndarray, class_names: Sequence[str], max_count: int | None = 10
) -> list[Confusion]:
    """Return the most frequent pairs of a true class and another predicted one.

    Args:
        predictions: Each image's predicted label.
        labels: Each image's true label.
        class_names: The classes by label.
        max_count: The number of pairs to return, or None for all.
    """
    pairs, counts = np.unique(np.stack([labels, predictions], 1)[labels != predictions], axis=0, return_counts=True)
    class_sizes = np.bincount(labels)
    return [
        Confusion(
            label=class_names[pairs[index, 0]],
            predicted_label=class_names[pairs[index, 1]],
            share=float(100 * counts[index] / class_sizes[pairs[index, 0]]),
            image_count=int(counts[index]),
        )
        for index in np.argsort(-counts, kind="stable")[:max_count]
    ]


def compute_reliability(confidences: np.ndarray, is_correct: np.ndarray) -> list[ReliabilityBin]:
    """Return the reliability diagram over intervals of equal width, without the empty ones.

    Args:
        confidences: Each image's top probability, from 0 to 1. NaN counts as 0.
        is_correct: Whether each prediction is correct.
    """
    confidences = np.nan_to_num(confidences.astype(np.float64))
    bin_indices = np.minimum(confidences * RELIABILITY_BIN_COUNT, RELIABILITY_BIN_COUNT - 1).astype(int)
    return [
        ReliabilityBin(
            confidence=round(float(100 * confidences[mask].mean()), 2),
            accuracy=round(float(100 * is_correct[mask].mean()), 2),
            image_count=int(mask.sum()),
        )
        for mask in (bin_indices == index for index in np.unique(bin_indices))
    ]
