"""Evaluating a method's classifiers on the test images of each task."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from hf_cflat.continual.inference import Inference
from hf_cflat.continual.scoring import compute_reliability, compute_task_accuracy, find_confusions
from hf_cflat.data import LabeledImages, Split
from hf_cflat.formats.checks import compute_calibration_error
from hf_cflat.formats.edits import list_classes_by_task, map_former_names, relabel_accuracies
from hf_cflat.formats.results import HEAD, TOP_K, Scores, TaskRecord
from hf_cflat.methods import Method
from hf_cflat.models import Output

_CONFIDENCE = "head confidence"
_POOLED_ACCURACIES = ("accuracy", "balanced_accuracy", "top5_accuracy")
"""The fields of `Scores` that cover all test images."""


class MissingTests(NamedTuple):
    """The test images that earlier tasks were evaluated on, and that the current data lacks.

    Args:
        task_indices: The earlier tasks that lack a class or their domain.
        is_incomplete: Whether the union of all test sets lacks a class or a domain.
    """

    task_indices: set[int]
    is_incomplete: bool


def create_unmeasured_scores(task_sizes: Sequence[int]) -> Scores:
    """Return the scores of a task without test images.

    Args:
        task_sizes: The number of classes of each task so far.
    """
    return Scores(accuracy=None, task_accuracies=[None] * len(task_sizes))


def relabel_test_images(split: Split, class_names: Sequence[str], history: Sequence[TaskRecord]) -> LabeledImages:
    """Return the images with the model's labels, which are negative for an unknown class.

    A class also matches its names from before a rename or a merge. Otherwise an edit would exempt it from the score.

    Args:
        split: The test images.
        class_names: The model's classes.
        history: The model's tasks and edits.
    """
    label_by_name = {name: label for label, name in enumerate(class_names)}
    labels = split.relabel(class_names).labels
    former_labels = {former: label_by_name[name] for former, name in map_former_names(history).items()}
    if former_labels:
        indices = split.relabel(list(former_labels)).labels
        labels = np.where((labels < 0) & (indices >= 0), np.array([*former_labels.values()])[indices], labels)
    return LabeledImages(split.images.table, labels)


def evaluate_method(
    method: Method, tests: Sequence[Inference], rows_by_task: Sequence[np.ndarray] | None = None
) -> dict[str, Scores]:
    """Return the scores of the head, under `HEAD`, and of each classifier in `method.compute_other_scores`.

    Args:
        method: The method, with its model.
        tests: The test sets, which are pooled.
        rows_by_task: The indices of each task's images in the pool. Default: the images of the classes that it added.
    """

    def predict_labels(output: Output) -> dict[str, Tensor]:
        class_scores = {HEAD: output.logits, **method.compute_other_scores(output.features)}
        # A stable sort breaks ties as argmax does.
        rankings = {
            name: values.argsort(dim=1, descending=True, stable=True)[:, :TOP_K]
            for name, values in class_scores.items()
        }
        return rankings | {_CONFIDENCE: output.logits.float().softmax(1).amax(1)}

    task_sizes = method.model.task_sizes
    labels = np.concatenate([test.images.labels for test in tests])
    outputs = [test.run(predict_labels) for test in tests if len(test.images)]
    if not outputs:
        return {
            HEAD: create_unmeasured_scores(task_sizes).model_copy(update={"class_accuracies": [None] * sum(task_sizes)})
        }
    confidences = np.concatenate([output.pop(_CONFIDENCE) for output in outputs])
    scores = {}
    for name in outputs[0]:
        top_labels = np.concatenate([output[name] for output in outputs])
        predictions = top_labels[:, 0]
        metrics = compute_task_accuracy(predictions, labels, task_sizes)
        if rows_by_task is not None:
            is_correct = predictions == labels
            metrics["task_accuracies"] = [
                float(100 * is_correct[rows].sum() / len(rows)) if len(rows) else None for rows in rows_by_task
            ]
        metrics["top5_accuracy"] = float(100 * (top_labels == labels[:, None]).any(1).mean())
        if name == HEAD:
            metrics["confusions"] = find_confusions(predictions, labels, method.model.class_names)
            metrics["reliability"] = compute_reliability(confidences, predictions == labels)
        else:
            del metrics["class_accuracies"]
        scores[name] = Scores(**metrics)
    return scores


def find_missing_tests(
    history: Sequence[TaskRecord], labels: np.ndarray, rows_by_task: Sequence[np.ndarray], scored_domains: set[str]
) -> MissingTests:
    """Find the classes and domains that earlier tasks were evaluated on, and that the test images lack.

    Args:
        history: The records of the tasks that precede this run.
        labels: The class of each test image so far.
        rows_by_task: The indices of each task's images in `labels`.
        scored_domains: The domains that have images in `labels`.
    """
    measured_labels: set[int] = set()
    label_ranges: list[range] = []
    class_count = 0
    rows = relabel_accuracies(history, [record.scores[HEAD].class_accuracies for record in history])
    for class_names, row in zip(list_classes_by_task(history), rows, strict=True):
        label_ranges.append(range(class_count, class_count + len(class_names)))
        class_count += len(class_names)
        # A record without class accuracies is taken to have measured every class.
        accuracies = row or [0.0] * class_count
        measured_labels |= {label for label, accuracy in enumerate(accuracies) if accuracy is not None}
    present_labels = [set(labels[rows].tolist()) for rows in rows_by_task]
    without_domain = {index for index, record in enumerate(history) if record.domains and not present_labels[index]}
    without_class = {
        index
        for index, record in enumerate(history)
        if not record.domains and measured_labels.intersection(label_ranges[index]) - present_labels[index]
    }
    measured_tasks = {
        index
        for record in history
        for index, accuracy in enumerate(record.scores[HEAD].task_accuracies)
        if accuracy is not None
    }
    missing_domains = {domain for index in without_domain & measured_tasks for domain in history[index].domains}
    is_incomplete = bool(missing_domains - scored_domains or measured_labels.difference(labels.tolist()))
    return MissingTests(without_class | without_domain, is_incomplete)


def mask_missing_scores(scores: Mapping[str, Scores], missing: MissingTests) -> dict[str, Scores]:
    """Set to None each accuracy that covers fewer test images than before, and so is not comparable.

    Args:
        scores: The result of `evaluate_method`.
        missing: The result of `find_missing_tests`.
    """
    masked = {}
    for name, classifier_scores in scores.items():
        update: dict[str, Any] = dict.fromkeys(_POOLED_ACCURACIES) if missing.is_incomplete else {}
        update["task_accuracies"] = [
            None if index in missing.task_indices else accuracy
            for index, accuracy in enumerate(classifier_scores.task_accuracies)
        ]
        masked[name] = classifier_scores.model_copy(update=update)
    return masked


def format_evaluation(scores: Mapping[str, Scores], class_names: Sequence[str], skipped: int) -> dict[str, Any]:
    """Return the result of `ContinualLearner.evaluate`: the head's metrics, and each other classifier's under its name.

    Args:
        scores: The result of `evaluate_method`.
        class_names: The model's classes by label.
        skipped: The number of images whose class the model has not learned.
    """
    metrics = {
        name: {key: getattr(classifier_scores, key) for key in (*_POOLED_ACCURACIES, "task_accuracies")}
        for name, classifier_scores in scores.items()
    }
    class_accuracies = dict(zip(class_names, scores[HEAD].class_accuracies or (), strict=True))
    metrics[HEAD]["calibration_error"] = compute_calibration_error(scores[HEAD].reliability or [])
    return {**metrics.pop(HEAD), "class_accuracies": class_accuracies, **metrics, "skipped": skipped}
