"""The standard metrics of continual learning, as `evaluate` metrics that work offline. All are in percent.

The learner calls the functions of `scoring` itself, since `evaluate` is slow to import and to compute.
"""

from collections.abc import Sequence
from typing import Any

import datasets
import evaluate
import numpy as np

from hf_cflat.continual.scoring import compute_continual_accuracy, compute_task_accuracy


class _OfflineMetric(evaluate.Metric):
    columns: datasets.Features

    def __init__(self) -> None:
        super().__init__(keep_in_memory=True)

    def _info(self) -> evaluate.MetricInfo:
        return evaluate.MetricInfo(description=str(self.__doc__), citation="", features=self.columns)


class TaskAccuracy(_OfflineMetric):
    """Top-1 `accuracy`, `balanced_accuracy`, `task_accuracies` and `class_accuracies`, with all classes competing.

    Balanced accuracy is the mean accuracy over the classes that occur in `references`. `compute` takes:

    Args:
        predictions: Each image's predicted label.
        references: Each image's true label.
        task_sizes: The number of classes that each task added.
        tasks: Each image's task index. Defaults to the task that added its class.
    """

    columns = datasets.Features(predictions=datasets.Value("int64"), references=datasets.Value("int64"))

    def _compute(
        self,
        predictions: Sequence[int],
        references: Sequence[int],
        task_sizes: Sequence[int],
        tasks: Sequence[int] | None = None,
    ) -> dict[str, Any]:
        return compute_task_accuracy(np.array(predictions[:]), np.array(references[:]), task_sizes, tasks)


class ContinualAccuracy(_OfflineMetric):
    """Avg, Last and forgetting, from the results of `TaskAccuracy` after each task.

    A task's forgetting is its best accuracy at any time minus its last one, so it is never negative. A metric that
    depends on an accuracy of None is None too. `compute` takes:

    Args:
        accuracies: The accuracy after each task.
        matrix: The `task_accuracies` after each task.
    """

    columns = datasets.Features(accuracies=datasets.Value("float64"), matrix=datasets.List(datasets.Value("float64")))

    def _compute(self, accuracies: Sequence[float], matrix: Sequence[Sequence[float]]) -> dict[str, Any]:
        return compute_continual_accuracy(list(accuracies), list(map(list, matrix)))
