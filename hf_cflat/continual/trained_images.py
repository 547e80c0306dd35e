"""A run's record of the images that it has trained on, so that later tasks never test on them.

The hashes permit membership tests, so they stay in the run, outside the task directory.
Without them, the same holdout seed and fraction still hold out no trained image, except the one that a class trained on
because all its images were below the threshold.
"""

from bisect import bisect_left
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

import numpy as np
import torch

from hf_cflat.atomic import rename_atomically, wrap_save_errors
from hf_cflat.continual.saved_task import SavedTask
from hf_cflat.data import Task
from hf_cflat.serialization import read_tensors, write_tensors

HASHES_DIRECTORY_NAME = "image_hashes"


@dataclass(frozen=True)
class TrainedImages:
    """The training images of a task and of those before it.

    Args:
        hashes: Their 64-bit content hashes, sorted.
        unrecorded_class_count: The number of first classes whose images are not all in `hashes`, because a task was
            moved out of its run.
        exempt_class_count: The number of first classes that were trained with the holdout of format versions 1 and 2.
    """

    hashes: np.ndarray
    unrecorded_class_count: int
    exempt_class_count: int

    @classmethod
    def read(cls, task: SavedTask | None) -> Self:
        """Read the record of a saved task. It is empty if the task is not in its run.

        Args:
            task: The task, or None for a base model.
        """
        if task is None or not _get_path(task.directory).is_file():
            class_count = len(task.class_names) if task else 0
            return cls(np.empty(0, dtype=np.int64), class_count, 0 if task and task.checksums else class_count)
        tensors = read_tensors(_get_path(task.directory))
        return cls(
            tensors["hashes"].numpy(), int(tensors["unrecorded_class_count"]), int(tensors["exempt_class_count"])
        )

    def add_tasks(self, tasks: list[Task]) -> Self:
        """Return the record after more tasks.

        Args:
            tasks: The tasks whose training images are added.
        """
        return replace(self, hashes=np.unique(np.concatenate([self.hashes, *(task.train_hashes for task in tasks)])))

    def contains_tasks(self, tasks: list[Task]) -> bool:
        """Return whether the tasks bring no new image, and would count some twice. Removed classes may be relearned.

        Args:
            tasks: The tasks to learn next.
        """
        has_known_class = any((task.train.labels < tasks[0].first_label).any() for task in tasks)
        return has_known_class and all(np.isin(task.train_hashes, self.hashes).all() for task in tasks)

    def select_classes(self, kept_labels: list[int]) -> Self:
        """Return the record after an edit of the classes.

        Args:
            kept_labels: The lowest previous label of each remaining class, in ascending order.
        """
        return replace(
            self,
            unrecorded_class_count=bisect_left(kept_labels, self.unrecorded_class_count),
            exempt_class_count=bisect_left(kept_labels, self.exempt_class_count),
        )

    def write(self, task_directory: Path) -> None:
        """Write the record atomically.

        Args:
            task_directory: The directory of the task that it belongs to, in a run.
        """
        path = _get_path(task_directory)
        with wrap_save_errors(path):
            path.parent.mkdir(exist_ok=True)
            write_tensors(
                path.with_suffix(".partial"), {name: torch.tensor(value) for name, value in vars(self).items()}
            )
            rename_atomically(path.with_suffix(".partial"), path)


def _get_path(task_directory: Path) -> Path:
    task_directory = task_directory.resolve()
    return task_directory.parent / HASHES_DIRECTORY_NAME / f"{task_directory.name}.safetensors"
