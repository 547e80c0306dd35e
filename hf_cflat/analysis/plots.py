"""The plots of runs' results. Each is a separate `Figure` that is not registered with pyplot."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import ListedColormap
from matplotlib.figure import Figure
from matplotlib.patches import Patch

from hf_cflat.analysis.drawing import (
    FOREGROUND_COLOR,
    LITERAL_TEXT,
    format_numbered_label,
    get_line_style,
    label_tasks,
    replace_none_with_nan,
    style_axes,
)
from hf_cflat.analysis.run import Run
from hf_cflat.formats.results import Results

Lines = Mapping[str, Sequence[float | None]]

_HALF_PAGE_SIZE = (5.6, 4.6)
_UNMEASURED_COLOR = "#d5d2cc"
_STEP_TYPE_COLORS = {"Anchor": "#b8430f", "Shortcut": "#f4b04f", "Plain": "#c9d6e4"}
_MAX_ANNOTATED_TASKS = 12


def accuracy_plot(runs: Sequence[Run]) -> Figure:
    """Plot the accuracy on all tasks so far, after each task.

    Args:
        runs: One line is drawn for each. A single run also gets lines for its newest task, its first task, and its
            balanced accuracy where that differs from the accuracy.
    """
    lines: Lines
    if len(runs) == 1:
        lines = _get_accuracy_lines(runs[0].results)
    else:
        lines = {_format_run_label(number, run): run.results.accuracies for number, run in enumerate(runs, 1)}
    figure, axes = _plot_accuracies(runs, lines, "Accuracy (%)")
    if len(runs) == 1:
        _annotate_accuracies(axes, runs[0].results.accuracies)
    _add_legend(axes)
    return figure


def plot_balanced_accuracy(runs: Sequence[Run]) -> Figure:
    """Plot the balanced accuracy of several runs after each task.

    Args:
        runs: One line is drawn for each that has balanced accuracies.
    """
    lines = {
        _format_run_label(number, run): run.results.balanced_accuracies or [] for number, run in enumerate(runs, 1)
    }
    figure, axes = _plot_accuracies(runs, lines, "Balanced accuracy (%)")
    _add_legend(axes)
    return figure


def plot_passes_per_step(runs: Sequence[Run]) -> Figure:
    """Plot the passes per step of several runs in each task.

    Args:
        runs: One line is drawn for each that took training steps.
    """
    lines = {
        _format_run_label(number, run): [task.passes_per_step for task in run.tasks]
        for number, run in enumerate(runs, 1)
    }
    figure, axes = _plot_lines(runs, lines, "Passes per step", "Task")
    axes.set_ylim(0, 1.08 * axes.get_ylim()[1])
    _add_legend(axes)
    return figure


def plot_accuracy_matrix(run: Run) -> Figure:
    """Plot a heat map whose row t holds the accuracy on each of tasks 0..t after task t.

    Args:
        run: The run.
    """
    task_count = len(run.tasks)
    matrix = np.full((task_count, task_count), np.nan)
    for index, accuracies in enumerate(run.results.accuracy_matrix):
        matrix[index, : index + 1] = replace_none_with_nan(accuracies)
    is_unmeasured = np.isnan(matrix) & np.tri(task_count, dtype=bool)

    figure = Figure(figsize=_HALF_PAGE_SIZE, layout="constrained")
    axes = figure.subplots()
    edges = np.arange(task_count + 1) - 0.5
    is_annotated = task_count <= _MAX_ANNOTATED_TASKS
    borders: dict[str, Any] = {"edgecolor": "white", "linewidth": 1 if is_annotated else 0}
    cells = axes.pcolormesh(edges, edges, matrix, cmap="YlGnBu", vmin=0, vmax=100, **borders)
    figure.colorbar(cells, label="Accuracy (%)", aspect=30)
    if is_unmeasured.any():
        colormap = ListedColormap([_UNMEASURED_COLOR])
        axes.pcolormesh(edges, edges, np.where(is_unmeasured, 0, np.nan), cmap=colormap, **borders)
        axes.legend(handles=[Patch(color=_UNMEASURED_COLOR, label="Not measured")], loc="upper right", frameon=False)
    if is_annotated:
        font_size = max(9, 20 - 2 * task_count)
        for row, column in np.argwhere(~np.isnan(matrix)):
            accuracy = matrix[row, column]
            color = "white" if accuracy > 55 else "black"
            axes.text(column, row, f"{accuracy:.0f}", ha="center", va="center", color=color, fontsize=font_size)
    label_tasks(axes.xaxis, [run], "Tested on task")
    label_tasks(axes.yaxis, [run], "After task")
    axes.set_ylim(task_count - 0.5, -0.5)
    axes.spines[:].set_visible(False)
    axes.tick_params(length=0 if is_annotated else 3)
    return figure


def plot_step_types(run: Run) -> Figure:
    """Plot the passes per step in each task, above the shares of anchor, shortcut and plain steps.

    Args:
        run: The run.
    """
    figure = Figure(figsize=_HALF_PAGE_SIZE, layout="constrained")
    passes_axes, share_axes = figure.subplots(2, sharex=True, height_ratios=(2, 3))
    task_count = len(run.tasks)
    passes = [task.passes_per_step for task in run.tasks]
    passes_axes.plot(replace_none_with_nan(passes), **get_line_style(0, task_count) | {"color": FOREGROUND_COLOR})
    passes_axes.set_ylim(0, 1.2 * max(1, *(value or 0 for value in passes)))
    style_axes(passes_axes, "Passes per step")

    steps = np.array([[task.anchors, task.shortcuts, task.plain_steps] for task in run.tasks], dtype=float)
    shares = 100 * steps / np.maximum(steps.sum(axis=1, keepdims=True), 1)
    bottoms = shares.cumsum(axis=1) - shares
    width = 1 if task_count > 30 else min(0.8, 0.25 * task_count)
    for column, (name, color) in enumerate(_STEP_TYPE_COLORS.items()):
        share_axes.bar(range(task_count), shares[:, column], width, bottom=bottoms[:, column], color=color, label=name)
    share_axes.set_ylim(0, 100)
    share_axes.legend(loc="lower center", bbox_to_anchor=(0.5, 1), ncols=3, frameon=False, borderaxespad=0.1)
    style_axes(share_axes, "Share of steps (%)")
    label_tasks(share_axes.xaxis, [run], "Task")
    figure.align_ylabels()
    return figure


def _get_accuracy_lines(results: Results) -> Lines:
    lines = {"All tasks so far": results.accuracies}
    if len(results.tasks) > 1:
        lines["Newest task"] = [row[-1] for row in results.accuracy_matrix]
        lines["First task"] = [row[0] for row in results.accuracy_matrix]
    if results.balanced_accuracies and results.has_distinct_balanced_accuracy:
        lines["All tasks so far, balanced"] = results.balanced_accuracies
    return lines


def _annotate_accuracies(axes: Axes, accuracies: Sequence[float | None]) -> None:
    """Shade the tasks without an accuracy. A single task has no line, so its value is printed."""
    unmeasured_indices = [index for index, accuracy in enumerate(accuracies) if accuracy is None]
    for index in unmeasured_indices:
        label = "All tasks: not measured" if index == unmeasured_indices[0] else None
        axes.axvspan(index - 0.5, index + 0.5, color=_UNMEASURED_COLOR, alpha=0.4, linewidth=0, zorder=0, label=label)
    first = accuracies[0]
    if len(accuracies) == 1 and first is not None:
        axes.annotate(f"{first:.2f}", (0, first), xytext=(8, 0), textcoords="offset points", va="center")


def _format_run_label(number: int, run: Run) -> str:
    label = format_numbered_label(number, run.name, width=28)
    return f"Run {label}" if label.isdigit() else label


def _plot_accuracies(runs: Sequence[Run], lines: Lines, y_label: str) -> tuple[Figure, Axes]:
    figure, axes = _plot_lines(runs, lines, y_label, "After task")
    measured = [value for values in lines.values() for value in values if value is not None] or [0, 100]
    axes.set_ylim(max(0, 10 * math.floor(min(measured) / 10 - 0.1)), min(100, 10 * math.ceil(max(measured) / 10 + 0.1)))
    return figure, axes


def _plot_lines(runs: Sequence[Run], lines: Lines, y_label: str, x_label: str) -> tuple[Figure, Axes]:
    # The height increases with the number of legend entries.
    figure = Figure(figsize=(10, max(4, 0.25 * len(lines))), layout="constrained")
    axes = figure.subplots()
    for index, (label, values) in enumerate(lines.items()):
        if any(value is not None for value in values):
            # Earlier lines are drawn on top, and a marker at 0 or 100 is not clipped.
            style = get_line_style(index, len(values))
            axes.plot(replace_none_with_nan(values), label=label, zorder=4 - index / len(lines), clip_on=False, **style)
    style_axes(axes, y_label)
    label_tasks(axes.xaxis, runs, x_label)
    return figure, axes


def _add_legend(axes: Axes) -> None:
    if not axes.lines:
        axes.text(0.5, 0.5, "Not measured", ha="center", va="center", transform=axes.transAxes)
        return
    for text in axes.legend(loc="upper left", bbox_to_anchor=(1.01, 1), frameon=False).get_texts():
        text.set(**LITERAL_TEXT)
