"""Comparison of a study's cells with their baselines, paired by seed."""

from dataclasses import dataclass
from statistics import fmean
from typing import NamedTuple

from hf_cflat.study.results import CellId, Labels, RunRecord, StudyRecord, list_label_combinations

COMPARED_METRICS = {"avg": "Avg", "last": "Last"}
"""The title of each metric that is compared with the baseline."""

RunsBySeed = dict[int, RunRecord]


class Difference(NamedTuple):
    """The mean of paired differences.

    Args:
        mean: The mean.
        margin: Half the width of its 95% Student-t interval, or None if there is only one pair.
    """

    mean: float
    margin: float | None


@dataclass(frozen=True)
class Row:
    """One cell and the runs with which it is paired.

    Args:
        labels: The cell's labels on the baseline's axes.
        is_baseline: Whether the cell is its own baseline.
        runs: The cell's runs.
        baseline_runs: The runs of its baseline.
        joint_runs: The runs of its joint-training baseline.
    """

    labels: Labels
    is_baseline: bool
    runs: RunsBySeed
    baseline_runs: RunsBySeed
    joint_runs: RunsBySeed

    @property
    def name(self) -> str:
        """The cell's labels, without the names of their axes."""
        return ", ".join(self.labels.values())


class Comparison(NamedTuple):
    """The cells that have the same baseline.

    Args:
        shared_labels: Their labels on the axes that the baseline does not name.
        rows: The cells.
    """

    shared_labels: Labels
    rows: list[Row]


def compare_cells(study: StudyRecord) -> list[Comparison]:
    """Return a comparison for each combination of labels on the axes that the baseline does not name.

    Args:
        study: The study, finished or not.
    """
    varied_axes = {axis: labels for axis, labels in study.axes.items() if axis in study.baseline}
    other_axes = {axis: labels for axis, labels in study.axes.items() if axis not in varied_axes}
    comparisons = []
    for shared_labels in list_label_combinations(other_axes):
        baseline_runs = study.get_runs(CellId(labels=shared_labels | study.baseline))
        rows = []
        for labels in list_label_combinations(varied_axes):
            runs = study.get_runs(CellId(labels=shared_labels | labels))
            joint_id = study.select_joint_candidate(shared_labels | labels)
            joint_runs = {} if joint_id is None else study.get_runs(joint_id)
            rows.append(Row(labels, labels == study.baseline, runs, baseline_runs, joint_runs))
        comparisons.append(Comparison(shared_labels, rows))
    return comparisons


def count_diverged(runs: RunsBySeed) -> int:
    """Return the number of runs that diverged. They have no metrics, so they are in no mean and no pair.

    Args:
        runs: A cell's runs.
    """
    return sum(run.diverged for run in runs.values())


def compute_mean(runs: RunsBySeed, metric: str) -> float | None:
    """Return a metric's mean, or None if no run has it.

    Args:
        runs: A cell's runs.
        metric: The metric's name.
    """
    values = _get_values(runs, metric)
    return fmean(values.values()) if values else None


def compute_gains(runs: RunsBySeed, baseline_runs: RunsBySeed, metric: str) -> list[float]:
    """Return a cell's metric minus its baseline's, for each seed that both have.

    Args:
        runs: The cell's runs.
        baseline_runs: The baseline's runs.
        metric: The metric's name.
    """
    baseline_values = _get_values(baseline_runs, metric)
    values = _get_values(runs, metric)
    return [value - baseline_values[seed] for seed, value in values.items() if seed in baseline_values]


def compute_difference(runs: RunsBySeed, baseline_runs: RunsBySeed, metric: str) -> Difference | None:
    """Return the mean of `compute_gains` with its confidence interval, or None if there is no pair.

    Args:
        runs: The cell's runs.
        baseline_runs: The baseline's runs.
        metric: The metric's name.
    """
    from scipy import stats  # It is slow to import, and a report of single runs does not need it.

    gains = compute_gains(runs, baseline_runs, metric)
    if len(gains) < 2:
        return Difference(gains[0], None) if gains else None
    return Difference(fmean(gains), float(stats.t.ppf(0.975, len(gains) - 1) * stats.sem(gains)))


def _get_values(runs: RunsBySeed, metric: str) -> dict[int, float]:
    return {seed: run.metrics[metric] for seed, run in runs.items() if metric in run.metrics}
