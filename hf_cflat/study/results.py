"""study.json: a study's grid, and the metrics of each finished run."""

import json
import math
from collections.abc import Mapping, Sequence
from contextlib import suppress
from itertools import product
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, FiniteFloat, model_validator

from hf_cflat.atomic import write_bytes
from hf_cflat.errors import InputError, wrap_errors
from hf_cflat.formats.base import Percent, parse_model
from hf_cflat.serialization import FORMAT_VERSION, read_json
from hf_cflat.validation import check_choice

STUDY_NAME = "study.json"

Labels = dict[str, str]
"""A label for each axis."""
Axes = Annotated[dict[str, Annotated[list[str], Field(min_length=1)]], Field(min_length=1)]
"""The labels of each axis."""
EvaluationSplit = Literal["test", "validation"]


class _Record(BaseModel):
    model_config = ConfigDict(frozen=True, strict=True)


class CellId(_Record):
    """The position of a cell in a study.

    Args:
        labels: Its label on each axis. A cell of the joint baseline has labels only on `JointRecord.axes`.
        joint: For a cell of the joint baseline, its labels in the baseline's own grid.
        tuning: Whether the cell evaluates a candidate of the joint baseline on validation data.
    """

    labels: Labels
    joint: Labels | None = None
    tuning: bool = False

    @property
    def key(self) -> tuple[object, ...]:
        """A hashable, sortable value that does not depend on the order of the axes."""
        return tuple(sorted((self.joint or {}).items())), self.tuning, tuple(sorted(self.labels.items()))

    def __str__(self) -> str:
        if self.joint is None:
            return format_labels(self.labels)
        labels = ", ".join(format_labels(part) for part in (self.labels, self.joint) if part)
        return f"{'joint tuning' if self.tuning else 'joint'} ({labels})"


class RunRecord(CellId):
    """One finished run of a cell. Every other keyword argument is a metric.

    Args:
        seed: The run's seed.
        digest: The cell's digest when it was trained.
        release: The version of hf_cflat that trained it. Releases before 0.6.0 recorded none.
        diverged: Whether the loss or the gradient became non-finite. Such a run has no metrics.
    """

    model_config = ConfigDict(extra="allow")
    __pydantic_extra__: dict[str, FiniteFloat] = Field(init=False)

    seed: int
    digest: str
    release: str | None = None
    diverged: bool = False

    @property
    def metrics(self) -> dict[str, float]:
        """The run's metrics, by name."""
        return self.__pydantic_extra__


class JointRecord(_Record):
    """The joint-training baseline of a study.

    Args:
        axes: The study's axes that change the model or the images. Each combination of their labels has a baseline.
        grid: The baseline's own axes, whose combinations of labels are the candidates.
    """

    axes: list[str]
    grid: Axes


class PublishedFigure(_Record):
    """The published result of one cell.

    Args:
        labels: The cell's label on each axis.
        metrics: The published `avg`, `last` or both.
        deviations: The settings in which the cell differs from its recipe. With any, its runs are no reproduction.
    """

    labels: Labels
    metrics: dict[str, Percent]
    deviations: list[str]


class PublishedRecord(_Record):
    """The published results with which a study is compared.

    Args:
        source: Where they were published.
        figures: One entry for each cell that has a published result.
    """

    source: str
    figures: list[PublishedFigure] = Field(min_length=1)


class StudyRecord(_Record):
    """The content of study.json.

    Args:
        axes: The labels of each axis.
        baseline: The labels of the cell with which the others are paired.
        seeds: The seeds of the report. The first one also tunes the joint baseline.
        scored_on: The data on which the cells are evaluated.
        joint: The joint-training baseline, or None.
        published: The published results, or None.
        runs: All finished runs, including those of labels and seeds that were removed since.
        name: The name of the study's directory, or of a renamed file. It is not saved.
    """

    axes: Axes
    baseline: Labels
    seeds: list[int] = Field(min_length=1)
    scored_on: EvaluationSplit
    joint: JointRecord | None = None
    published: PublishedRecord | None = None
    runs: list[RunRecord]
    name: str = ""

    @model_validator(mode="after")
    def _check_consistency(self) -> Self:
        check_baseline(self.baseline, self.axes)
        for axis in self.joint.axes if self.joint else []:
            check_choice("joint.axes", axis, self.axes)
        if len({(run.key, run.seed) for run in self.runs}) < len(self.runs):
            raise InputError("A run is listed twice")
        return self

    @classmethod
    def load(cls, path: str | Path) -> Self:
        """Read and validate a study.

        Args:
            path: A study directory, or its JSON file.
        """
        file = get_study_path(path)
        name = file.parent.resolve().name if file.name == STUDY_NAME else file.stem
        content = read_json(file)
        with wrap_errors(f"{file} is not a valid study", "Correct or restore the file.", ValueError):
            study = parse_model(cls, content)
        return study.model_copy(update={"name": name})  # Not validated: a path need not be valid Unicode.

    def save(self, path: Path) -> None:
        """Write the study atomically, one run a line, in an order that does not depend on which run ended first.

        Args:
            path: The JSON file.
        """
        header = {"format_version": FORMAT_VERSION} | self.model_dump(exclude={"runs", "name"}, exclude_none=True)
        header_lines = [f'  "{key}": {json.dumps(value, ensure_ascii=False)},' for key, value in header.items()]
        run_lines = [
            f"    {json.dumps(run.model_dump(exclude_defaults=True), ensure_ascii=False)}"
            for run in sorted(self.runs, key=lambda run: (run.key, run.seed))
        ]
        write_bytes(
            path, "\n".join(["{", *header_lines, '  "runs": [', ",\n".join(run_lines), "  ]", "}", ""]).encode()
        )

    def replace_baseline(self, baseline: Labels) -> Self:
        """Return a copy with another baseline.

        Args:
            baseline: A label for one axis or more.
        """
        check_baseline(baseline, self.axes)
        return self.model_copy(update={"baseline": baseline})

    def get_runs(self, cell_id: CellId) -> dict[int, RunRecord]:
        """Return a cell's finished runs with the study's current seeds, by seed.

        Args:
            cell_id: The cell.
        """
        key = cell_id.key
        return {run.seed: run for run in self.runs if run.seed in self.seeds and run.key == key}

    def get_tuning_run(self, cell_id: CellId) -> RunRecord | None:
        """Return the run that evaluated a candidate of the joint baseline on validation data, or None.

        Args:
            cell_id: The candidate.
        """
        return self.get_runs(cell_id.model_copy(update={"tuning": True})).get(self.seeds[0])

    def list_joint_candidates(self, labels: Labels) -> list[CellId]:
        """Return the candidates for a cell's joint baseline. The list is empty if the study has none.

        Args:
            labels: The labels of a cell of the grid.
        """
        if self.joint is None:
            return []
        workload_labels = {axis: labels[axis] for axis in self.joint.axes}
        return [CellId(labels=workload_labels, joint=joint) for joint in list_label_combinations(self.joint.grid)]

    def select_joint_candidate(self, labels: Labels) -> CellId | None:
        """Return a cell's joint baseline: the candidate with the best validation accuracy. None until all are tuned.

        Args:
            labels: The labels of a cell of the grid.
        """
        candidates = self.list_joint_candidates(labels)
        if len(candidates) < 2:
            return candidates[0] if candidates else None
        accuracies = []
        for candidate in candidates:
            run = self.get_tuning_run(candidate)
            if run is None:
                return None
            accuracies.append(run.metrics.get("last", -math.inf))
        return candidates[accuracies.index(max(accuracies))]


def extract_metrics(results: Mapping[str, Any]) -> dict[str, float]:
    """Return the metrics that a study records, rounded to four decimals. Unmeasured ones are left out.

    Args:
        results: The content of a run's results.json.
    """
    nme = results.get("nme", {})
    metrics = {
        "avg": results["average_accuracy"],
        "last": results["last_accuracy"],
        "balanced_avg": results.get("average_balanced_accuracy"),
        "balanced_last": results.get("last_balanced_accuracy"),
        "top5_avg": results.get("average_top5_accuracy"),
        "top5_last": results.get("last_top5_accuracy"),
        "forgetting": results["forgetting"],
        "nme_avg": nme.get("average_accuracy"),
        "nme_last": nme.get("last_accuracy"),
        "passes": results["passes_per_step"],
        "trigger_rate": results.get("trigger_rate"),
        "images_per_second": results["train_samples_per_second"],
    }
    return {name: round(value, 4) for name, value in metrics.items() if value is not None}


def check_baseline(baseline: Labels, axes: Mapping[str, Sequence[str]]) -> None:
    """Raise `InputError` unless the baseline names one axis or more, each with one of its labels.

    Args:
        baseline: The baseline's labels.
        axes: The labels of each axis.
    """
    if not baseline:
        raise InputError("The baseline names no axis. Give one, such as {rule: none}, or leave it out.")
    for axis, label in baseline.items():
        check_choice("The baseline's axis", axis, axes)
        check_choice(f"The baseline's {axis}", label, axes[axis])


def list_label_combinations(axes: Mapping[str, Sequence[str]]) -> list[Labels]:
    """Return the Cartesian product of the axes. The last axis varies fastest.

    Args:
        axes: The labels of each axis.
    """
    return [dict(zip(axes, labels, strict=True)) for labels in product(*axes.values())]


def format_labels(labels: Labels) -> str:
    """Return labels as text, such as `method=wa, rule=turbo`.

    Args:
        labels: A label for each axis.
    """
    return ", ".join(f"{axis}={label}" for axis, label in labels.items())


def get_release_series(version: str) -> str:
    """Return a version's major and minor number. Releases of one series have the same defaults.

    Args:
        version: A version of hf_cflat, such as 0.6.1.
    """
    return ".".join(version.split(".")[:2])


def get_study_path(path: str | Path) -> Path:
    """Return the path of a study's JSON file.

    Args:
        path: A study directory, or the file itself.
    """
    return Path(path, STUDY_NAME) if Path(path).is_dir() else Path(path)


def is_study(path: str | Path) -> bool:
    """Return whether a path names a study, valid or not.

    Args:
        path: A directory or a JSON file.
    """
    with suppress(OSError, ValueError, TypeError, RecursionError):
        file = get_study_path(path)
        content = file.read_bytes()
        return file.name == STUDY_NAME or "axes" in json.loads(content)
    return False
