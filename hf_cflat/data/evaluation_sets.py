"""The test images that a run scores after each task, and those that count toward each task's own accuracy."""

import hashlib
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from hf_cflat.data.images import LabeledImages
from hf_cflat.data.splits import Split
from hf_cflat.data.tasks import Task, TaskSplitConfig, remove_trained_rows, sample_rows

EarlierTask = tuple[list[str], Sequence[str]]
"""The new classes and the domains of a task that the model has learned."""

_DIGEST_LENGTH = 16


class EvaluationSets(NamedTuple):
    """The test images of all tasks, including those of earlier calls.

    Args:
        images_by_task: The images that are scored from each task on. No image is in two of them.
        rows_by_task: The images of each task's own accuracy, as indices into the concatenation of `images_by_task`.
        additional_images: The scored images that are in no `Task.test`.
        digests: Identifies the images of each task's own accuracy. Only accuracies of one digest are comparable.
        first_task_by_domain: For each learned domain that has test images, the task from which they are scored.
    """

    images_by_task: list[LabeledImages]
    rows_by_task: list[np.ndarray]
    additional_images: LabeledImages
    digests: list[str]
    first_task_by_domain: dict[str, int]


def select_evaluation_sets(
    test: Split, earlier: Sequence[EarlierTask], tasks: Sequence[Task], config: TaskSplitConfig
) -> EvaluationSets:
    """Return the test images of the earlier tasks and of the new ones.

    A task's own images are those of its new classes. For a task by domain, they are its domains' images of all
    classes up to that task. A task that has neither gets the images of the classes that it trains on.

    Args:
        test: The test split of the new dataset.
        earlier: The tasks that the model has learned.
        tasks: The new tasks.
        config: The size and the seed of the test subsets.
    """
    all_tasks = [*earlier, *((task.class_names, task.domains) for task in tasks)]
    images = test.relabel([name for names, _ in all_tasks for name in names])
    train_hashes = [task.train_hashes for task in tasks]
    own_rows = remove_trained_rows(test, _select_earlier_rows(test, images, earlier, tasks, config), train_hashes)
    for task in tasks:
        if task.merged_domains:  # Its `test` lacks the classes that come after an image's domain.
            rows = _select_domain_rows(test, images, task.domains, range(task.labels.stop), config)
            own_rows += remove_trained_rows(test, [np.concatenate(rows)], train_hashes)
        elif task.class_names and not task.domains:
            own_rows.append(task.test_rows[task.test.labels >= task.first_label])
        else:
            own_rows.append(task.test_rows)

    task_rows = np.concatenate([task.test_rows for task in tasks])
    other_rows = task_rows
    learned_domains = [domain for _, domains in all_tasks for domain in domains if test.domains is not None]
    if test.domains is not None:
        is_learned = test.get_domain_mask(learned_domains)
        pair_ids = test.domains * (images.labels.max(initial=0) + 1) + images.labels
        # These classes were added after the task of the images' domain.
        is_late = is_learned & (images.labels >= 0)
        is_late &= ~np.isin(pair_ids, pair_ids[np.concatenate([task_rows, *own_rows])])
        late_rows = [
            _sample_test_rows(images, is_late & (test.domains == domain), np.unique(images.labels[is_late]), config)
            for domain in np.unique(test.domains[is_late])
        ]
        other_rows = np.concatenate([task_rows, *remove_trained_rows(test, late_rows, train_hashes)])

    first_task_indices = np.full(len(images), len(all_tasks))
    class_counts = np.cumsum([len(names) for names, _ in all_tasks])
    first_task_indices[other_rows] = np.searchsorted(class_counts, images.labels[other_rows], side="right")
    for index, rows in reversed(list(enumerate(own_rows))):
        first_task_indices[rows] = index
    scored_rows = [np.flatnonzero(first_task_indices == index) for index in range(len(all_tasks))]
    positions = first_task_indices.argsort(kind="stable").argsort()
    return EvaluationSets(
        [images.select(rows) for rows in scored_rows],
        [positions[rows] for rows in own_rows],
        images.select(np.setdiff1d(np.concatenate(scored_rows), task_rows)),
        [_compute_digest(test.compute_hashes(rows), images.labels[rows]) for rows in own_rows],
        {
            domain: int(first_task_indices[mask].min())
            for domain in learned_domains
            if (mask := test.get_domain_mask([domain])).any()
        },
    )


def _compute_digest(hashes: np.ndarray, labels: np.ndarray) -> str:
    """Return a digest of the images and of their partition into classes, whatever the order and the labels' values."""
    order = np.lexsort((labels, hashes))
    _, first_indices, class_indices = np.unique(labels[order], return_index=True, return_inverse=True)
    content = np.stack([hashes[order], first_indices[class_indices]]).astype("<i8")
    return hashlib.sha256(content.tobytes()).hexdigest()[:_DIGEST_LENGTH]


def _select_earlier_rows(
    test: Split, images: LabeledImages, earlier: Sequence[EarlierTask], tasks: Sequence[Task], config: TaskSplitConfig
) -> list[np.ndarray]:
    """Leave out the classes and domains that the new tasks train on. Their test images may be new too."""
    is_unused = np.ones(len(images), dtype=bool)
    for task in tasks:
        if task.domains:
            is_unused &= ~test.get_domain_mask(task.domains)
        else:
            is_unused &= ~np.isin(images.labels, task.known_labels)
    rows, class_count = [], 0
    for names, domains in earlier:
        class_count += len(names)
        if domains and test.domains is not None:
            parts = _select_domain_rows(test, images, domains, range(class_count), config)
            parts = [part[is_unused[part]] for part in parts]
            # An accuracy on only some of a merged task's domains is not that task's.
            rows.append(np.concatenate(parts) if all(map(len, parts)) else np.empty(0, dtype=np.int64))
        else:
            rows.append(_sample_test_rows(images, is_unused, range(class_count - len(names), class_count), config))
    return rows


def _select_domain_rows(
    test: Split, images: LabeledImages, domains: Sequence[str], labels: range, config: TaskSplitConfig
) -> list[np.ndarray]:
    return [_sample_test_rows(images, test.get_domain_mask([domain]), labels, config) for domain in domains]


def _sample_test_rows(
    images: LabeledImages, mask: np.ndarray, labels: Iterable[int], config: TaskSplitConfig
) -> np.ndarray:
    return sample_rows(images, mask, labels, config.max_eval_samples_per_class, config.class_order_seed)
