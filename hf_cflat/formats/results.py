"""The results of a task, as stored in learner.json, and those of a run, as stored in results.json.

Accuracies are in percent. One that was not measured, because its test images were unavailable, is None.
"""

from collections.abc import Sequence
from itertools import accumulate
from statistics import fmean
from typing import Any, Literal, Self

from pydantic import (
    ConfigDict,
    Field,
    SerializerFunctionWrapHandler,
    field_validator,
    model_serializer,
    model_validator,
)

from hf_cflat.formats.base import Count, FormatVersion, NonNegative, Percent, StoredModel, parse_model, validate_length
from hf_cflat.formats.checks import Confusion, RegressionCheck, ReliabilityBin
from hf_cflat.formats.edits import ClassEdit, list_classes_by_task

LEARNER_NAME = "learner.json"
RESULTS_NAME = "results.json"
HEAD = "head"
"""The name of the model's own classifier, beside others such as `nme`."""
TOP_K = 5
"""The number of predictions that count for the top-5 accuracy."""
OPTIONAL_RECORD_KEYS = ("edit", "checkpoint_digest", "regression", "collisions", "merged_domains", "test_digests")
"""The keys of a `TaskRecord` from format version 4 or later. They are omitted if None."""


def compute_balanced_accuracy(class_accuracies: Sequence[float | None] | None) -> float | None:
    """Return the mean accuracy over the classes that have test images, or None if there are none.

    Args:
        class_accuracies: Each class's accuracy, with None for a class without test images.
    """
    measured = [accuracy for accuracy in class_accuracies or () if accuracy is not None]
    return fmean(measured) if measured else None


def summarize_accuracies(kind: Literal["balanced", "top5"], accuracies: Sequence[float | None]) -> dict[str, Any]:
    """Return the three fields of an `AccuracySummary` for one kind of accuracy.

    Args:
        kind: The kind, as the fields' names spell it.
        accuracies: The accuracy after each task. If one is None, so is their mean.
    """
    measured = [accuracy for accuracy in accuracies if accuracy is not None]
    return {
        f"average_{kind}_accuracy": fmean(measured) if len(measured) == len(accuracies) else None,
        f"last_{kind}_accuracy": accuracies[-1],
        f"{kind}_accuracies": list(accuracies),
    }


def _omit_null_keys(content: dict[str, Any], keys: Sequence[str]) -> dict[str, Any]:
    return {key: value for key, value in content.items() if value is not None or key not in keys}


class Scores(StoredModel):
    """One classifier's accuracies after one task.

    Args:
        accuracy: Over all test images.
        task_accuracies: Over each task's test images.
        class_accuracies: Over each class's test images. Only the head has them, from format version 2.
        balanced_accuracy: The mean over the classes, from format version 3. Read it with `get_balanced_accuracy`.
        confusions: The most frequent errors. Only the head has them, from format version 4.
        reliability: The reliability diagram, likewise.
        top5_accuracy: The share of test images whose class is among the five highest scores, from format version 5.
    """

    accuracy: Percent | None
    task_accuracies: list[Percent | None]
    class_accuracies: list[Percent | None] | None = None
    balanced_accuracy: Percent | None = None
    confusions: list[Confusion] | None = None
    reliability: list[ReliabilityBin] | None = None
    top5_accuracy: Percent | None = None

    def get_balanced_accuracy(self) -> float | None:
        """Return the stored balanced accuracy, or else the one that `class_accuracies` imply."""
        if self.accuracy is None or self.balanced_accuracy is not None:
            return self.balanced_accuracy
        return compute_balanced_accuracy(self.class_accuracies)

    @model_serializer(mode="wrap")
    def _serialize(self, handler: SerializerFunctionWrapHandler) -> dict[str, Any]:
        # An older record must serialize as it was stored, because a task's digest covers all earlier records.
        optional_keys = ("class_accuracies", "balanced_accuracy", "confusions", "reliability", "top5_accuracy")
        return _omit_null_keys(handler(self), optional_keys)


class Counts(StoredModel):
    """The update rule's counters over one task.

    Args:
        steps: Optimizer steps.
        passes: Forward and backward passes.
        anchors: Steps that computed a sharpness or flatness gradient exactly.
        shortcuts: Steps that reused a cached direction.
        flatness_steps: Steps with a flatness term.
    """

    steps: Count = 0
    passes: Count = 0
    anchors: Count = 0
    shortcuts: Count = 0
    flatness_steps: Count = 0

    @property
    def plain_steps(self) -> int:
        """The steps that were neither anchors nor shortcuts."""
        return self.steps - self.anchors - self.shortcuts

    @property
    def passes_per_step(self) -> float | None:
        """The mean number of passes, or None without steps."""
        return self.passes / self.steps if self.steps else None

    @model_validator(mode="after")
    def _validate_step_total(self) -> Self:
        if self.plain_steps < 0:
            raise ValueError(f"anchors={self.anchors} and shortcuts={self.shortcuts} exceed steps={self.steps}")
        return self


class ExemplarAccuracy(StoredModel):
    """The accuracy on the old classes' exemplars, which format versions up to 3 stored. A task's digest covers it.

    Args:
        before: Before the task.
        after: After the task.
    """

    before: Percent | None = None
    after: Percent | None = None


class TaskRecord(StoredModel):
    """One entry of the `history` in learner.json. The order of its fields is part of a task's digest.

    Args:
        class_names: The classes that the task added.
        rates: The learning rates that the task used, by setting name.
        scores: The accuracies after the task, by classifier name. `HEAD` is required.
        counts: The update rule's counters.
        timed_samples: The training images that `timed_seconds` covers.
        timed_seconds: The training time since the last resume.
        domain: The task's domain, in a domain-incremental run.
        dataset: The dataset's Hub id, if it has one.
        exemplar_accuracy: Only in records of format versions up to 3.
        edit: Set if the task is an edit of the classes.
        checkpoint_digest: Set if the task is a classifier that was trained elsewhere: the SHA-256 of its head.
        regression: Set if the task had a `regression_dataset`.
        collisions: The task's new classes whose images resemble an old class, if the method can tell.
        merged_domains: The domains that `merge_tasks` has made this task, from format version 7.
        test_digests: Identifies the test images of each of the `task_accuracies` in `scores`, from format version 7.
    """

    class_names: list[str]
    rates: dict[str, int | float | None] = Field(default_factory=dict)
    scores: dict[str, Scores]
    counts: Counts = Counts()
    timed_samples: Count = 0
    timed_seconds: NonNegative = 0.0
    domain: str | None = None
    dataset: str | None = None
    exemplar_accuracy: ExemplarAccuracy | None = None
    edit: ClassEdit | None = None
    checkpoint_digest: str | None = None
    regression: RegressionCheck | None = None
    collisions: list[Confusion] | None = None
    merged_domains: list[str] | None = None
    test_digests: list[str] | None = None

    @property
    def domains(self) -> Sequence[str]:
        """The domains that the task trained on. A task without a `task_column` has none."""
        return (self.merged_domains or []) if self.domain is None else [self.domain]

    @property
    def has_failed(self) -> bool:
        """Whether the old classes lost more than `max_accuracy_drop`."""
        return self.regression is not None and self.regression.failed

    @model_serializer(mode="wrap")
    def _serialize(self, handler: SerializerFunctionWrapHandler) -> dict[str, Any]:
        return _omit_null_keys(handler(self), OPTIONAL_RECORD_KEYS)

    @field_validator("scores")
    @classmethod
    def _require_head(cls, scores: dict[str, Scores]) -> dict[str, Scores]:
        if HEAD not in scores:
            raise ValueError(f"The key {HEAD!r} is missing")
        return scores


class TaskSummary(Counts):
    """One entry of `tasks` in results.json: the `Counts`, and the following.

    Args:
        class_names: The classes that the task added.
        domain: The task's domain, in a domain-incremental run.
        edit: As in `TaskRecord`.
        regression: As in `TaskRecord`.
        collisions: As in `TaskRecord`.
        confusions: As in the head's `Scores`.
        reliability: As in the head's `Scores`.
        learning_rate: The backbone's learning rate, if the task trained.
        head_learning_rate: The head's learning rate, if the task trained.
        train_samples_per_second: The training throughput, if the task trained.
    """

    model_config = ConfigDict(coerce_numbers_to_str=True)

    class_names: list[str]
    domain: str | None = None
    edit: ClassEdit | None = None
    regression: RegressionCheck | None = None
    collisions: list[Confusion] | None = None
    confusions: list[Confusion] | None = None
    reliability: list[ReliabilityBin] | None = None
    learning_rate: NonNegative | None = None
    head_learning_rate: NonNegative | None = None
    train_samples_per_second: NonNegative | None = None

    @model_serializer(mode="wrap")
    def _serialize(self, handler: SerializerFunctionWrapHandler) -> dict[str, Any]:
        optional_keys = ("learning_rate", "head_learning_rate", "confusions", "reliability", *OPTIONAL_RECORD_KEYS)
        return _omit_null_keys(handler(self), optional_keys)


class RunSettings(StoredModel):
    """The `config` of results.json. The settings that are not declared here are kept as they are.

    Args:
        method: The method's name.
        rule: The update rule's name.
        class_order: All classes by label, including those that an unfinished run has not reached.
        model_name_or_path: The base model.
        dataset_name: The dataset, unless it was passed as an object.
    """

    model_config = ConfigDict(extra="allow")

    method: str
    rule: str
    class_order: list[str]
    model_name_or_path: str | None = None
    dataset_name: str | None = None


class AccuracySummary(StoredModel):
    """One classifier's metrics over a run.

    Args:
        average_accuracy: The mean of `accuracies`.
        last_accuracy: The last of `accuracies`.
        forgetting: An earlier task's best accuracy minus its last one, averaged over those tasks. It is None if
            the test images of one of them have changed.
        average_balanced_accuracy: The mean of `balanced_accuracies`.
        last_balanced_accuracy: The last of `balanced_accuracies`.
        average_top5_accuracy: The mean of `top5_accuracies`.
        last_top5_accuracy: The last of `top5_accuracies`.
        accuracies: The accuracy over all test images, after each task.
        balanced_accuracies: The mean accuracy over the classes, after each task.
        top5_accuracies: The top-5 accuracy after each task. Format versions up to 4 did not measure it.
        accuracy_matrix: Row t holds the accuracy on each of tasks 0..t after task t.
    """

    average_accuracy: Percent | None = None
    last_accuracy: Percent | None = None
    forgetting: Percent | None = None
    average_balanced_accuracy: Percent | None = None
    last_balanced_accuracy: Percent | None = None
    average_top5_accuracy: Percent | None = None
    last_top5_accuracy: Percent | None = None
    accuracies: list[Percent | None]
    balanced_accuracies: list[Percent | None] | None = None
    top5_accuracies: list[Percent | None] | None = None
    accuracy_matrix: list[list[Percent | None]]


_STEP_RATE_KEYS = ("trigger_rate", "flatness_rate", "anchor_share", "shortcut_share", "plain_share")


class Results(AccuracySummary):
    """The results of a run: the head's `AccuracySummary`, and the following.

    Args:
        format_version: That of the file which was read. `to_dict` omits it.
        classifiers: The other classifiers, such as `nme`. In results.json, each is a top-level key.
        class_accuracies: Row t holds each known class's accuracy after task t, under the labels after any edits.
        passes_per_step: Over all training steps.
        trigger_rate: The fraction of steps that were anchors or shortcuts.
        flatness_rate: The fraction of steps with a flatness term.
        anchor_share: The fraction of anchor steps.
        shortcut_share: The fraction of shortcut steps.
        plain_share: The fraction of plain steps.
        train_samples_per_second: The training throughput over all tasks.
        tasks: The finished tasks.
        config: The run's settings.
        versions: The libraries and the hardware.
    """

    format_version: FormatVersion | None = Field(default=None, exclude=True)
    classifiers: dict[str, AccuracySummary] = Field(default_factory=dict)
    class_accuracies: list[list[Percent | None] | None] | None = None
    passes_per_step: NonNegative | None = None
    trigger_rate: NonNegative | None = None
    flatness_rate: NonNegative | None = None
    anchor_share: NonNegative | None = None
    shortcut_share: NonNegative | None = None
    plain_share: NonNegative | None = None
    train_samples_per_second: NonNegative | None = None
    tasks: list[TaskSummary] = Field(min_length=1)
    config: RunSettings
    versions: dict[str, str] | None = None

    @property
    def class_counts(self) -> list[int]:
        """The number of known classes after each task."""
        changes = (len(task.class_names) - (task.edit.dropped_class_count if task.edit else 0) for task in self.tasks)
        return list(accumulate(changes))

    @property
    def has_distinct_balanced_accuracy(self) -> bool:
        """Whether any balanced accuracy differs from the accuracy, as it does for classes of unequal test size."""
        pairs = zip(self.accuracies, self.balanced_accuracies or (), strict=False)
        return any(abs(balanced - (accuracy or 0)) > 1e-6 for accuracy, balanced in pairs if balanced is not None)

    @property
    def has_top5_accuracy(self) -> bool:
        """Whether the last top-5 accuracy was measured, on more than five classes. On fewer it is always 100."""
        return self.last_top5_accuracy is not None and self.class_counts[-1] > TOP_K

    def get_balanced_accuracy(self, task_index: int) -> float | None:
        """Return the balanced accuracy after a task, or None if it was not measured.

        Args:
            task_index: The task's index.
        """
        return self.balanced_accuracies[task_index] if self.balanced_accuracies else None

    @classmethod
    def from_dict(cls, content: object) -> Self:
        """Validate the content of results.json. Absent balanced accuracies are derived from `class_accuracies`.

        Args:
            content: The parsed file of any readable format version, or the result of `to_dict`.

        Raises:
            ValueError: With one line that names the first invalid key.
        """
        results = parse_model(cls, content)
        if results.balanced_accuracies or not results.class_accuracies:
            return results
        balanced_accuracies = [
            None if accuracy is None else compute_balanced_accuracy(class_accuracies)
            for accuracy, class_accuracies in zip(results.accuracies, results.class_accuracies, strict=True)
        ]
        return results.model_copy(update=summarize_accuracies("balanced", balanced_accuracies))

    def to_dict(self) -> dict[str, Any]:
        """Return the content of results.json, without `format_version`."""
        content = _omit_null_keys(self.model_dump(), (*_STEP_RATE_KEYS, "versions"))
        classifiers = content.pop("classifiers")
        return content | classifiers

    @model_validator(mode="before")
    @classmethod
    def _collect_classifiers(cls, content: object) -> object:
        if not isinstance(content, dict):
            return content
        classifiers = {
            name: value for name, value in content.items() if isinstance(value, dict) and "accuracy_matrix" in value
        }
        return {"classifiers": classifiers} | content

    @model_validator(mode="after")
    def _validate_lengths(self) -> Self:
        for key in ("accuracies", "balanced_accuracies", "top5_accuracies", "accuracy_matrix", "class_accuracies"):
            validate_length(key, getattr(self, key), len(self.tasks))
        for index, class_count in enumerate(accumulate(map(len, list_classes_by_task(self.tasks)))):
            validate_length(f"accuracy_matrix[{index}]", self.accuracy_matrix[index], index + 1)
            if self.class_accuracies:
                validate_length(f"class_accuracies[{index}]", self.class_accuracies[index], class_count)
        if len(self.config.class_order) < self.class_counts[-1]:
            raise ValueError(f"config.class_order lacks some of the tasks' {self.class_counts[-1]} classes")
        return self
