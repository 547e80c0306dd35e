"""A study's tables, for the terminal and as Markdown."""

import math
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from rich import box
from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from hf_cflat.analysis.drawing import png
from hf_cflat.analysis.report_directory import replace_files
from hf_cflat.study.comparison import (
    COMPARED_METRICS,
    Difference,
    Row,
    RunsBySeed,
    compare_cells,
    compute_difference,
    compute_gains,
    compute_mean,
    count_diverged,
)
from hf_cflat.study.plot import plot_gains
from hf_cflat.study.results import (
    CellId,
    JointRecord,
    PublishedFigure,
    PublishedRecord,
    StudyRecord,
    format_labels,
    list_label_combinations,
)

_PAGE_NAME = "report.md"
_MISSING_VALUE = "-"


class _TextTable(NamedTuple):
    title: str
    label_header: str
    labels: list[str]  # The first column. It is not in `rows`, since an axis may have the name of another column.
    rows: list[dict[str, str]]  # The text of the other columns, by header.
    note: str = ""

    def list_lines(self) -> list[list[str]]:
        body = [[label, *row.values()] for label, row in zip(self.labels, self.rows, strict=True)]
        return [[self.label_header, *self.rows[0]], *body]


def write_study_report(studies: Sequence[StudyRecord], output_dir: str | Path) -> Path:
    """Write the Markdown page and a plot for each study, and return the page's path.

    Args:
        studies: The studies, finished or not.
        output_dir: The report's directory. An earlier report in it is replaced.
    """
    blocks: list[str] = []
    images = {}
    for number, study in enumerate(studies, 1):
        blocks += _render_markdown(study)
        figure = plot_gains(study)
        if figure is not None:
            image_name = f"gain-{number}.png"
            images[image_name] = png(figure)
            blocks.append(f"![Accuracy gain against passes per step]({image_name})")
    # A directory's name need not be valid Unicode.
    page = ("\n\n".join(blocks) + "\n").encode("utf-8", errors="replace")
    replace_files(Path(output_dir), {**images, _PAGE_NAME: page})
    return Path(output_dir, _PAGE_NAME)


def print_tables(studies: Sequence[StudyRecord]) -> None:
    """Print each study's tables to the terminal.

    Args:
        studies: The studies, finished or not.
    """
    console = Console()
    for study in studies:
        console.print(Text(study.name, "bold"), Text(_format_caption(study)), sep="\n", end="\n\n")
        for text_table in _build_tables(study):
            (label_header, *headers), *rows = text_table.list_lines()
            # In a narrow terminal, a margin moves to a second line and no number is cut.
            columns = [Column(Text(header), justify="right", overflow="fold") for header in headers]
            label_column = Column(Text(label_header), overflow="fold")
            table = Table(label_column, *columns, box=box.SIMPLE_HEAD, padding=0)
            for row in rows:
                table.add_row(*map(Text, row))
            if text_table.title:
                console.print(Text(text_table.title, "bold"))
            console.print(table)
            if text_table.note:
                console.print(Text(text_table.note))


def _render_markdown(study: StudyRecord) -> Iterator[str]:
    yield f"# {_escape_markdown(study.name)}"
    yield _escape_markdown(_format_caption(study))
    for table in _build_tables(study):
        if table.title:
            yield f"## {_escape_markdown(table.title)}"
        header, *rows = ([_escape_markdown(text) for text in line] for line in table.list_lines())
        alignment = ["---", *["---:"] * (len(header) - 1)]
        yield "\n".join(f"| {' | '.join(row)} |" for row in (header, alignment, *rows))
        if table.note:
            yield _escape_markdown(table.note)


def _escape_markdown(text: str) -> str:
    """Escape all markup but underscores inside a word, which Markdown ignores."""
    return re.sub(r"[\\`*\[\]<>|&~$#]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", text)


def _format_caption(study: StudyRecord) -> str:
    caption = (
        f"Accuracy on {study.scored_on} data, in percent. Seeds: {', '.join(map(str, study.seeds))}. "
        f"Δ is the mean difference from {format_labels(study.baseline)} over the seeds that both have (Pairs), "
        "± the margin of its 95% Student-t interval."
    )
    if study.joint:
        caption += " Δ Joint is the same difference in Last from joint training on all tasks at once."
    if any(count_diverged(row.runs) for comparison in compare_cells(study) for row in comparison.rows):
        caption += " Runs that diverged are in no mean, which biases their cell upward."
    return caption


def _build_tables(study: StudyRecord) -> list[_TextTable]:
    tables = [
        _TextTable(
            title=format_labels(comparison.shared_labels),
            rows=[_format_row(row, study) for row in comparison.rows],
            label_header=", ".join(comparison.rows[0].labels),
            labels=[row.name for row in comparison.rows],
        )
        for comparison in compare_cells(study)
    ]
    if study.joint:
        tables += _build_joint_tables(study, study.joint)
    if study.published:
        tables.append(_build_published_table(study, study.published))
    return tables


def _build_published_table(study: StudyRecord, published: PublishedRecord) -> _TextTable:
    note = f"Δ is ours minus the published figure. Source: {published.source}"
    deviations = sorted({name for figure in published.figures for name in figure.deviations})
    if deviations:
        note = f"Not a reproduction: omitted runs differ from the recipe in {', '.join(deviations)}. {note}"
    return _TextTable(
        title="Published figures",
        rows=[_format_published_row(figure, study) for figure in published.figures],
        label_header=", ".join(study.axes),
        labels=[", ".join(figure.labels.values()) for figure in published.figures],
        note=note,
    )


def _format_published_row(figure: PublishedFigure, study: StudyRecord) -> dict[str, str]:
    runs = {} if figure.deviations else study.get_runs(CellId(labels=figure.labels))
    columns = {"Runs": "omitted" if figure.deviations else _format_run_count(runs, study)}
    for metric, title in COMPARED_METRICS.items():
        expected, actual = figure.metrics.get(metric), compute_mean(runs, metric)
        difference = None if expected is None or actual is None else Difference(actual - expected, None)
        columns[f"Published {title}"] = _format_number(expected)
        columns[f"Our {title}"] = _format_number(actual)
        columns[f"Δ {title}"] = _format_difference(difference)
    return columns


def _format_row(row: Row, study: StudyRecord) -> dict[str, str]:
    columns = {"Runs": _format_run_count(row.runs, study)}
    for metric, title in COMPARED_METRICS.items():
        difference = compute_difference(row.runs, row.baseline_runs, metric)
        columns[title] = _format_number(compute_mean(row.runs, metric))
        columns[f"Δ {title}"] = "baseline" if row.is_baseline else _format_difference(difference)
    if study.joint:
        columns["Δ Joint"] = _format_difference(compute_difference(row.runs, row.joint_runs, "last"))
    columns |= _format_balanced_accuracy(row.runs, study)
    if any(run.metrics.get("top5_last", 100) < 100 for run in study.runs):
        columns["Top-5"] = _format_number(compute_mean(row.runs, "top5_last"))
    pair_count = len(compute_gains(row.runs, row.baseline_runs, "avg"))
    columns["Pairs"] = _MISSING_VALUE if row.is_baseline else str(pair_count)
    columns["Passes"] = _format_number(compute_mean(row.runs, "passes"))
    return columns


def _build_joint_tables(study: StudyRecord, joint: JointRecord) -> Iterator[_TextTable]:
    for labels in list_label_combinations({axis: study.axes[axis] for axis in joint.axes}):
        selected = study.select_joint_candidate(labels)
        candidates = study.list_joint_candidates(labels)
        yield _TextTable(
            title=f"Joint training, {format_labels(labels)}" if labels else "Joint training",
            rows=[_format_joint_row(candidate, candidate == selected, study) for candidate in candidates],
            label_header=", ".join(joint.grid),
            labels=[", ".join(candidate.values()) for candidate in list_label_combinations(joint.grid)],
        )


def _format_joint_row(candidate: CellId, is_selected: bool, study: StudyRecord) -> dict[str, str]:
    tuning_run = study.get_tuning_run(candidate)
    columns = dict.fromkeys(("Validation", "Runs", "Last"), _MISSING_VALUE)
    runs = study.get_runs(candidate) if is_selected else {}
    if tuning_run is not None:
        columns["Validation"] = "diverged" if tuning_run.diverged else _format_number(tuning_run.metrics.get("last"))
    if is_selected:
        columns |= {"Runs": _format_run_count(runs, study), "Last": _format_number(compute_mean(runs, "last"))}
    return columns | _format_balanced_accuracy(runs, study)


def _format_balanced_accuracy(runs: RunsBySeed, study: StudyRecord) -> dict[str, str]:
    """Return the column of balanced Last, unless it equals Last in every run, as it does on balanced classes."""
    for run in study.runs:
        if abs(run.metrics.get("balanced_last", math.nan) - run.metrics.get("last", math.nan)) >= 0.005:
            return {"Balanced": _format_number(compute_mean(runs, "balanced_last"))}
    return {}


def _format_run_count(runs: RunsBySeed, study: StudyRecord) -> str:
    diverged_count = count_diverged(runs)
    finished_count = len(runs) - diverged_count
    if finished_count == len(study.seeds):
        return str(finished_count)
    return f"{finished_count} of {len(study.seeds)}" + (f", {diverged_count} diverged" if diverged_count else "")


def _format_number(value: float | None) -> str:
    return _MISSING_VALUE if value is None else f"{value:.2f}"


def _format_difference(difference: Difference | None) -> str:
    if difference is None:
        return _MISSING_VALUE
    return f"{difference.mean:+z.2f}" + ("" if difference.margin is None else f" ± {difference.margin:.2f}")
