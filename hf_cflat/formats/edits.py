"""Edits of a model's classes, and their effect on the labels of the tasks before them."""

from collections import defaultdict
from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import NamedTuple, Protocol

from hf_cflat.formats.base import StoredModel


class ClassEdit(StoredModel):
    """The removal, renaming and merging of classes, all applied at once.

    Args:
        new_names: The new name of each edited class, or None if it is removed. Classes with one new name are merged.
    """

    new_names: dict[str, str | None]

    @property
    def dropped_class_count(self) -> int:
        """The decrease in the number of classes."""
        return len(self.new_names) - len(set(self.new_names.values()) - {None})

    def group_labels(self, class_names: Sequence[str]) -> dict[str, list[int]]:
        """Return the previous labels of each class after the edit. A class is ordered by the lowest of them.

        Args:
            class_names: The classes before the edit, in label order.
        """
        groups = defaultdict(list)
        for label, name in enumerate(class_names):
            new_name = self.new_names.get(name, name)
            if new_name is not None:
                groups[new_name].append(label)
        return dict(groups)

    def describe(self) -> str:
        """Return the edit as plain text, such as `removed a; renamed b to c; merged d, e into f`."""
        previous_names = list(self.new_names)
        parts = [f"removed {name}" for name in previous_names if self.new_names[name] is None]
        for name, labels in self.group_labels(previous_names).items():
            members = ", ".join(previous_names[label] for label in labels)
            parts.append(f"merged {members} into {name}" if labels[1:] else f"renamed {members} to {name}")
        return "; ".join(parts)


class ClassChange(Protocol):
    """The part of a `TaskRecord` or a `TaskSummary` that determines the model's classes."""

    @property
    def class_names(self) -> list[str]: ...

    @property
    def edit(self) -> ClassEdit | None: ...


class TracedClass(NamedTuple):
    """One class of a model, with its labels in earlier tasks.

    Args:
        name: The current name.
        first_task: The task that added it, or the earliest of the classes that were merged into it.
        labels: By the index of an edit, the label just before it. Edits up to the class's last merge are absent.
        last_merge: The index of the last edit that merged it, or -1.
    """

    name: str
    first_task: int
    labels: dict[int, int]
    last_merge: int


def trace_classes(tasks: Sequence[ClassChange]) -> list[TracedClass]:
    """Return the classes after the last task, in label order.

    Args:
        tasks: All tasks of a model.
    """
    classes: list[TracedClass] = []
    for index, task in enumerate(tasks):
        if task.edit:
            previous_classes, classes = classes, []
            for name, labels in task.edit.group_labels([entry.name for entry in previous_classes]).items():
                first = previous_classes[labels[0]]
                if labels[1:]:
                    classes.append(TracedClass(name, first.first_task, {}, index))
                else:
                    classes.append(first._replace(name=name, labels=first.labels | {index: labels[0]}))
        classes += [TracedClass(name, index, {}, -1) for name in task.class_names]
    return classes


def list_classes_by_task(tasks: Sequence[ClassChange]) -> list[list[str]]:
    """Return the current names of the classes that each task added, without those that an edit has dropped.

    Args:
        tasks: All tasks of a model.
    """
    names: list[list[str]] = [[] for _ in tasks]
    for entry in trace_classes(tasks):
        names[entry.first_task].append(entry.name)
    return names


def relabel_accuracies(
    tasks: Sequence[ClassChange], rows: Sequence[list[float | None] | None]
) -> list[list[float | None] | None]:
    """Return per-class accuracies under the current labels. A merged class has None before its merge.

    Args:
        tasks: All tasks of a model.
        rows: For each task, the accuracies under the labels of that time, or None.
    """
    classes = trace_classes(tasks)
    class_counts = list(accumulate(map(len, list_classes_by_task(tasks))))
    edit_indices = [index for index, task in enumerate(tasks) if task.edit]
    relabeled_rows: list[list[float | None] | None] = []
    for start, next_edit in pairwise([0, *edit_indices, len(tasks)]):
        for index, row in enumerate(rows[start:next_edit], start):
            relabeled_rows.append(
                row
                and [
                    None if entry.last_merge > index else row[entry.labels.get(next_edit, label)]
                    for label, entry in enumerate(classes[: class_counts[index]])
                ]
            )
    return relabeled_rows


def map_former_names(tasks: Sequence[ClassChange]) -> dict[str, str]:
    """Return the current name of each class that has been renamed or merged, by each name that it had before.

    Args:
        tasks: All tasks of a model.
    """
    current_names: dict[str, str | None] = {}
    for edit in filter(None, (task.edit for task in tasks)):
        current_names = {former: name and edit.new_names.get(name, name) for former, name in current_names.items()}
        current_names |= edit.new_names
    return {former: name for former, name in current_names.items() if name}
