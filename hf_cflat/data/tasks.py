"""Partition of a dataset's classes or domains into tasks."""

import logging
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import reduce
from itertools import accumulate, pairwise
from operator import add
from typing import Self

import numpy as np

from hf_cflat.data.chunks import sample_classes
from hf_cflat.data.class_names import match_names
from hf_cflat.data.class_order import normalize_class_order, resolve_class_order
from hf_cflat.data.files import format_name_sample
from hf_cflat.data.images import LabeledImages
from hf_cflat.data.splits import Split
from hf_cflat.errors import InputError
from hf_cflat.validation import COUNT, SEED, check_choice, check_ranges

logger = logging.getLogger("hf_cflat")

_ClassGroup = tuple[str | None, list[str]]
"""The domain of a task, or None, and the classes of its training images."""


@dataclass
class TaskSplitConfig:
    """The number, size and order of the tasks."""

    num_tasks: int | None = field(
        default=None, metadata={"help": "Number of tasks. Alone, it divides all classes evenly. Default: one task."}
    )
    classes_per_task: int | None = field(
        default=None,
        metadata={"help": "New classes in each task. With num_tasks, only the first classes of the order are used."},
    )
    task_order: list[str] | None = field(
        default=None,
        metadata={"help": "The values of task_column to learn, in order. Default: all, in the dataset's order."},
    )
    shuffle_classes: bool = field(default=True, metadata={"help": "If false, use the dataset's class order."})
    class_order_seed: int = field(
        default=1993, metadata={"help": "Seed of the class order and of the subsets. 1993 gives the published order."}
    )
    max_train_samples_per_class: int | None = field(
        default=None, metadata={"help": "Train on a seeded subset of each class, for quick runs."}
    )
    max_eval_samples_per_class: int | None = field(
        default=None, metadata={"help": "Test on a seeded subset of each class, for quick runs."}
    )
    merge_tasks: bool = field(
        default=False,
        metadata={"help": "Train all tasks as one, on the same classes and images: the joint-training baseline."},
    )
    first_task_classes: int | None = field(
        default=None,
        metadata={"help": "Classes in the first task, as in B50 Inc10. classes_per_task or num_tasks splits the rest."},
    )
    class_order: list[str] | None = field(
        default=None,
        metadata={"help": "All classes in the order to learn them, as names or label indices. Default: shuffled."},
    )

    def __post_init__(self) -> None:
        check_ranges(
            self,
            num_tasks=COUNT,
            classes_per_task=COUNT,
            first_task_classes=COUNT,
            class_order_seed=SEED,
            max_train_samples_per_class=COUNT,
            max_eval_samples_per_class=COUNT,
        )
        if self.first_task_classes and not (self.num_tasks or self.classes_per_task):
            raise InputError(
                f"first_task_classes={self.first_task_classes} does not say how to divide the other classes. "
                "Also set classes_per_task or num_tasks."
            )
        self.class_order = normalize_class_order(self.class_order)

    def compute_task_sizes(self, class_count: int) -> list[int]:
        """Return the number of classes in each task.

        Args:
            class_count: The number of classes in the dataset.
        """
        first_sizes = [self.first_task_classes] if self.first_task_classes else []
        task_count = self.num_tasks - len(first_sizes) if self.num_tasks else None  # Without a first task's own size.
        required_count = sum(first_sizes) + (1 if task_count is None else task_count) * (self.classes_per_task or 1)
        if required_count > class_count:
            settings = {name: getattr(self, name) for name in ("first_task_classes", "num_tasks", "classes_per_task")}
            request = " with ".join(f"{name}={value}" for name, value in settings.items() if value)
            raise InputError(f"{request} needs {required_count} classes, but the dataset has {class_count}. Reduce it.")
        labels = range(sum(first_sizes), class_count)
        if self.classes_per_task is None:
            sizes = [len(part) for part in np.array_split(np.array(labels), task_count or 1)]
        else:
            sizes = [min(self.classes_per_task, class_count - start) for start in labels[:: self.classes_per_task]]
        return first_sizes + sizes[:task_count]


@dataclass(frozen=True)
class Task:
    """The images of one task. Labels are numbered consecutively over all tasks.

    Args:
        index: The task's index in the model's history.
        first_label: The label of the first new class.
        class_names: The new classes, in label order.
        train: The training images.
        test: The test images, of which there may be none.
        known_labels: The classes of earlier tasks that have training images in this one, in ascending order.
        domain: The task's value of the `task_column`, if there is one.
        train_hashes: The content hash of each training image.
        test_hashes: The content hash of each test image.
        test_rows: The index of each test image in its split.
        merged_domains: The domains that `merge_tasks` has made one task.
    """

    index: int
    first_label: int
    class_names: list[str]
    train: LabeledImages
    test: LabeledImages
    known_labels: tuple[int, ...] = ()
    domain: str | None = None
    train_hashes: np.ndarray = field(default_factory=lambda: np.empty(0, dtype=np.int64))
    test_hashes: np.ndarray = field(default_factory=lambda: np.empty(0, dtype=np.int64))
    test_rows: np.ndarray = field(default_factory=lambda: np.empty(0, dtype=np.int64))
    merged_domains: tuple[str, ...] = ()

    @property
    def domains(self) -> Sequence[str]:
        """The domains that the task trains on. A task without a `task_column` has none."""
        return self.merged_domains if self.domain is None else [self.domain]

    @property
    def labels(self) -> range:
        """The labels of the new classes."""
        return range(self.first_label, self.first_label + len(self.class_names))

    @property
    def present_labels(self) -> list[int]:
        """The labels of all classes with training images in this task, in ascending order."""
        return [*self.known_labels, *self.labels]

    def drop_training_classes(self, class_count: int) -> Self:
        """Return the task without the training images of the first classes.

        Args:
            class_count: The number of those classes.
        """
        rows = np.flatnonzero(self.train.labels >= class_count)
        return replace(self, train=self.train.select(rows), train_hashes=self.train_hashes[rows])


def split_into_tasks(
    train: Split, test: Split, config: TaskSplitConfig, known: Sequence[str] = (), first_index: int = 0
) -> list[Task]:
    """Return one task for each domain if `train` has domains, and otherwise tasks of disjoint classes.

    Args:
        train: The training split.
        test: The test split. Its copies of training images are removed, unless its `excluded_hashes` is None.
        config: The number, size and order of the tasks.
        known: The classes that the model has already, in label order.
        first_index: The index of the first task.
    """
    class_order = _get_class_order(train, config, known)
    if train.domains is None:
        groups = _group_by_class(class_order, config)
    else:
        groups = _group_by_domain(train, class_order, config)
    # Classes that no task uses come last.
    all_names = list(dict.fromkeys([*known, *(name for _, names in groups for name in names), *class_order]))
    label_by_name = {name: label for label, name in enumerate(all_names)}
    train_images, test_images = train.relabel(all_names), test.relabel(all_names)
    if (test_images.labels < 0).any():
        name = test.class_names[test.images.labels[test_images.labels < 0].min()]
        raise InputError(f"Class {name!r} has test images but no training images. Add some, or remove the class.")

    seed = config.class_order_seed
    train_rows, test_rows, first_labels = [], [], [len(known)]
    for domain, names in groups:
        labels = sorted(label_by_name[name] for name in names)
        first_labels.append(max(first_labels[-1], labels[-1] + 1))
        test_labels = labels if domain is None else range(first_labels[-1])
        train_mask, test_mask = (split.get_domain_mask([] if domain is None else [domain]) for split in (train, test))
        train_rows.append(sample_rows(train_images, train_mask, labels, config.max_train_samples_per_class, seed))
        test_rows.append(sample_rows(test_images, test_mask, test_labels, config.max_eval_samples_per_class, seed))
    train_hashes = [train.compute_hashes(rows) for rows in train_rows]
    test_rows = remove_trained_rows(test, test_rows, train_hashes)

    tasks = []
    for offset, (domain, names) in enumerate(groups):
        first_label = first_labels[offset]
        task = Task(
            index=first_index + offset,
            first_label=first_label,
            class_names=all_names[first_label : first_labels[offset + 1]],
            train=train_images.select(train_rows[offset]),
            test=test_images.select(test_rows[offset]),
            known_labels=tuple(sorted(label_by_name[name] for name in names if label_by_name[name] < first_label)),
            domain=domain,
            train_hashes=train_hashes[offset],
            test_hashes=test.compute_hashes(test_rows[offset]),
            test_rows=test_rows[offset],
        )
        if not len(task.test):
            logger.warning(f"Task {task.index} has no test images, so its accuracy is reported as null.")
        tasks.append(task)
    return [_merge_tasks(tasks)] if config.merge_tasks else tasks


def _get_class_order(train: Split, config: TaskSplitConfig, known: Sequence[str]) -> list[str]:
    """Return the dataset's classes in training order, each under its known or canonical name."""
    matches = train.match_class_names(known)
    renames = [f"{spelling} -> {name}" for spelling, name in matches.items() if spelling.strip() != name]
    if renames:
        logger.warning(
            f"Matched class names that differ only in spelling: {format_name_sample(renames)}. "
            "Set exact_class_names if they are different classes."
        )
    # A class is ordered by its most frequent spelling, so a rare variant does not change the tasks.
    main_spellings = {name: spelling for spelling, name in reversed(matches.items())}
    names = [matches[spelling] for spelling in train.class_names if main_spellings[matches[spelling]] == spelling]
    if config.class_order:
        return resolve_class_order(config.class_order, names, train.exact_class_names)
    if not config.shuffle_classes:
        return names
    return [names[index] for index in np.random.RandomState(config.class_order_seed).permutation(len(names))]


def _group_by_class(class_order: list[str], config: TaskSplitConfig) -> list[_ClassGroup]:
    if config.task_order:
        raise InputError("task_order lists values of task_column, which is not set. Set it, or unset task_order.")
    bounds = accumulate(config.compute_task_sizes(len(class_order)), initial=0)
    return [(None, class_order[start:stop]) for start, stop in pairwise(bounds)]


def _group_by_domain(train: Split, class_order: list[str], config: TaskSplitConfig) -> list[_ClassGroup]:
    if config.num_tasks or config.classes_per_task:
        raise InputError(
            "task_column already decides the tasks. Unset num_tasks and classes_per_task, and any first_task_classes."
        )
    requested = config.task_order or train.domain_names
    matches = match_names(requested, train.domain_names, train.exact_class_names)
    domains = [matches[domain] for domain in requested]
    if len(set(domains)) < len(domains):
        raise InputError(f"task_order={config.task_order} names a value twice. Remove the duplicate.")
    labels = train.relabel(class_order).labels
    groups: list[_ClassGroup] = []
    for domain in domains:
        check_choice("task_order", domain, train.domain_names)
        groups.append((domain, [class_order[label] for label in np.unique(labels[train.get_domain_mask([domain])])]))
    return groups


def sample_rows(
    images: LabeledImages, mask: np.ndarray, labels: Iterable[int], limit: int | None, seed: int
) -> np.ndarray:
    """Return the sorted rows in `mask` that have one of `labels`, at most `limit` of each class.

    Args:
        images: The images of a split.
        mask: The rows to select from.
        labels: The classes to select.
        limit: None selects all of a class's rows.
        seed: The seed of the samples.
    """
    return sample_classes(np.where(mask, images.labels, -1), labels, limit, seed)


def remove_trained_rows(test: Split, test_rows: list[np.ndarray], train_hashes: list[np.ndarray]) -> list[np.ndarray]:
    """Return each task's test rows without the images that this run or an earlier one trains on.

    Args:
        test: The test split.
        test_rows: The rows of each task.
        train_hashes: The content hashes of this run's training images, by task.
    """
    if test.excluded_hashes is None or not test_rows:
        return test_rows
    all_rows = np.concatenate(test_rows)
    is_trained = np.zeros(len(test.images), dtype=bool)
    is_trained[all_rows] = np.isin(test.compute_hashes(all_rows), np.concatenate([test.excluded_hashes, *train_hashes]))
    if is_trained.any():
        logger.warning(
            f"{is_trained.sum()} of {len(all_rows)} test images are training images too, and are not scored."
        )
    return [rows[~is_trained[rows]] for rows in test_rows]


def _merge_tasks(tasks: Sequence[Task]) -> Task:
    """Return one task with the classes and the images of all `tasks`."""
    first = tasks[0]
    known_labels = {label for task in tasks for label in task.known_labels if label < first.first_label}
    return Task(
        index=first.index,
        first_label=first.first_label,
        class_names=[name for task in tasks for name in task.class_names],
        train=reduce(add, (task.train for task in tasks)),
        test=reduce(add, (task.test for task in tasks)),
        known_labels=tuple(sorted(known_labels)),
        train_hashes=np.concatenate([task.train_hashes for task in tasks]),
        test_hashes=np.concatenate([task.test_hashes for task in tasks]),
        test_rows=np.concatenate([task.test_rows for task in tasks]),
        merged_domains=tuple(domain for task in tasks for domain in task.domains),
    )
