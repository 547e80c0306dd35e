"""Building a run's `Results` from its task records, and printing them."""

import platform
from collections.abc import Mapping, Sequence
from functools import cache
from importlib.metadata import version
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

import hf_cflat
from hf_cflat.continual import hardware
from hf_cflat.continual.config import ContinualConfig
from hf_cflat.continual.scoring import compute_continual_accuracy
from hf_cflat.formats.edits import relabel_accuracies
from hf_cflat.formats.results import (
    HEAD,
    AccuracySummary,
    Results,
    Scores,
    TaskRecord,
    TaskSummary,
    summarize_accuracies,
)
from hf_cflat.formats.tables import format_check_lines, format_result_rows, format_summary_lines
from hf_cflat.optim import StepCounts

_LIBRARIES = ("torch", "torchvision", "transformers", "accelerate", "datasets", "evaluate", "timm", "safetensors")


def build_results(
    history: Sequence[TaskRecord],
    settings: Mapping[str, Any],
    class_order: Sequence[str],
    versions: Mapping[str, str] | None = None,
) -> Results:
    """Summarize the finished tasks of a run.

    Args:
        history: The records of all tasks so far.
        settings: The run's resolved settings. The latest task's learning rates replace those in it.
        class_order: All classes by label, including those of later tasks.
        versions: The result of `get_versions`.
    """
    classifier_names = dict.fromkeys(name for record in history for name in record.scores)
    summaries = {name: _summarize_classifier(history, name) for name in classifier_names}
    head_summary = summaries.pop(HEAD)
    latest_rates = next((record.rates for record in reversed(history) if record.rates), {})
    total_counts = sum((StepCounts(**dict(record.counts)) for record in history), StepCounts())
    return Results.model_validate(
        {
            **dict(head_summary),
            **total_counts.rates(),
            "classifiers": summaries,
            "class_accuracies": relabel_accuracies(
                history, [record.scores[HEAD].class_accuracies for record in history]
            ),
            "train_samples_per_second": _compute_throughput(history),
            "tasks": [_summarize_task(record) for record in history],
            "config": {**settings, **latest_rates, "class_order": class_order},
            "versions": versions,
        }
    )


def get_versions(args: ContinualConfig) -> dict[str, str]:
    """Return the versions of Python and the libraries, and a description of the hardware.

    Args:
        args: The run's settings, which select the device.
    """
    return {
        "hf_cflat": hf_cflat.__version__,
        "python": platform.python_version(),
        **_read_library_versions(),
        "hardware": hardware.describe_hardware(args),
    }


@cache
def _read_library_versions() -> dict[str, str]:
    return {library: version(library) for library in _LIBRARIES}


def print_results(results: Results) -> None:
    """Print a table with one row per task, and the summary metrics.

    Args:
        results: The run's results.
    """
    header, *rows = format_result_rows(results)
    table = Table(box=box.SIMPLE_HEAD, padding=0, title=Text(f"{results.config.method} with {results.config.rule}"))
    for name in header:
        table.add_column(name, justify="left" if name == "Task" else "right")
    for row in rows:
        table.add_row(*map(Text, row))
    console = Console()
    console.print(table, Text("\n".join(format_summary_lines(results)), "bold"))
    for line in format_check_lines(results.tasks[-1]):
        console.print(Text(line))


def _summarize_classifier(history: Sequence[TaskRecord], name: str) -> AccuracySummary:
    rows = [
        record.scores.get(name) or Scores(accuracy=None, task_accuracies=[None] * (index + 1))
        for index, record in enumerate(history)
    ]
    metrics = compute_continual_accuracy([row.accuracy for row in rows], [row.task_accuracies for row in rows])
    if list_tasks_with_changed_tests(history):
        metrics["forgetting"] = None
    return AccuracySummary(
        **metrics,
        **summarize_accuracies("balanced", [row.get_balanced_accuracy() for row in rows]),
        **summarize_accuracies("top5", [row.top5_accuracy for row in rows]),
    )


def list_tasks_with_changed_tests(history: Sequence[TaskRecord]) -> list[int]:
    """Return the tasks whose last accuracy is on other test images than an earlier one.

    Args:
        history: The records of all tasks so far. One from before format version 7 has no digests, and is skipped.
    """

    def get_digests(record: TaskRecord) -> dict[int, str]:
        pairs = zip(record.test_digests or (), record.scores[HEAD].task_accuracies, strict=False)
        return {index: digest for index, (digest, accuracy) in enumerate(pairs) if accuracy is not None}

    last_digests = get_digests(history[-1])
    pairs = (pair for record in history[:-1] for pair in get_digests(record).items())
    return sorted({index for index, digest in pairs if last_digests.get(index, digest) != digest})


def _summarize_task(record: TaskRecord) -> TaskSummary:
    return TaskSummary(
        **dict(record.counts),
        class_names=record.class_names,
        domain=record.domain,
        edit=record.edit,
        regression=record.regression,
        collisions=record.collisions,
        confusions=record.scores[HEAD].confusions,
        reliability=record.scores[HEAD].reliability,
        learning_rate=record.rates.get("learning_rate"),
        head_learning_rate=record.rates.get("head_learning_rate"),
        train_samples_per_second=_compute_throughput([record]),
    )


def _compute_throughput(history: Sequence[TaskRecord]) -> float | None:
    seconds = sum(record.timed_seconds for record in history)
    return sum(record.timed_samples for record in history) / seconds if seconds else None
