"""The plots of a run's diagnostics."""

import math
from collections.abc import Mapping, Sequence
from statistics import NormalDist

import numpy as np
from matplotlib import colormaps
from matplotlib.cm import ScalarMappable
from matplotlib.colors import BoundaryNorm
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from hf_cflat.analysis.drawing import FOREGROUND_COLOR, get_color, get_line_style, replace_none_with_nan, style_axes
from hf_cflat.formats.diagnostics import VECTORS, FlatnessFile, GradientsFile

MAX_SLICES = 6
_SYMBOLS = dict(zip(VECTORS, ("g", "g_0", "g_{vs}", "g_{vf}"), strict=True))
_MAX_LABELED_TASKS = 12
_MAX_MARKERS = 60
_FLATNESS_METRICS = {"sharpness": "Sharpness", "top_eigenvalue": "Top eigenvalue", "trace": "Trace"}


def plot_gradient_drift(gradients: Mapping[int, GradientsFile]) -> Figure:
    """Plot each vector's distance and cosine to its value one interval earlier, with the tasks' steps concatenated.

    Args:
        gradients: The gradient diagnostics, by task index.
    """
    figure = Figure(figsize=(10, 5.6), layout="constrained")
    distance_axes, cosine_axes = figure.subplots(2, sharex=True)
    records = [record for content in gradients.values() for record in content.records]
    style_overrides = {"marker": "", "alpha": 0.8} if len(records) > _MAX_MARKERS else {}
    offset, midpoints = 0, {}
    for task_index, content in gradients.items():
        steps = [offset + record.step for record in content.records]
        for axes, metric in ((distance_axes, "distance"), (cosine_axes, "cosine")):
            for index, name in enumerate(VECTORS):
                style = get_line_style(index, len(records)) | style_overrides
                values = replace_none_with_nan([getattr(getattr(record, name), metric) for record in content.records])
                axes.plot(steps, values, linewidth=1, label=None if offset else f"${_SYMBOLS[name]}$", **style)
            if offset:
                axes.axvline(offset, color="#b9bfc7", linewidth=0.8, zorder=0)
        end = max(steps, default=offset)
        midpoints[task_index], offset = (offset + end) / 2, end
    if any(getattr(record, name).distance for record in records for name in VECTORS):
        distance_axes.set_yscale("log", nonpositive="mask")
    labeled_tasks = list(midpoints)[:: math.ceil(len(midpoints) / _MAX_LABELED_TASKS)]
    task_axis = distance_axes.secondary_xaxis("top")
    task_axis.set_ticks([midpoints[index] for index in labeled_tasks], [f"Task {index}" for index in labeled_tasks])
    task_axis.tick_params(length=0)
    task_axis.spines[:].set_visible(False)
    cosine_axes.set(xlim=(0, 1.01 * max(offset, 1)), ylim=(-1.05, 1.05), xlabel="Step, over the measured tasks")
    cosine_axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    style_axes(distance_axes, "Distance")
    style_axes(cosine_axes, "Cosine")
    distance_axes.legend(loc="upper left", bbox_to_anchor=(1.01, 1), frameon=False)
    figure.align_ylabels()
    return figure


def plot_norm_quantiles(gradients: Mapping[int, GradientsFile]) -> Figure:
    """Draw Q-Q plots of ‖g‖² and ‖g_0‖². Each task is standardized separately, as the gates reset with each.

    Args:
        gradients: The gradient diagnostics, by task index.
    """
    figure = Figure(figsize=(10, 4.2), layout="constrained")
    panels = figure.subplots(1, 2, sharex=True, sharey=True)
    edges = np.arange(min(gradients), max(gradients) + 2) - 0.5
    colors = ScalarMappable(BoundaryNorm(edges, len(edges) - 1), colormaps["viridis"].resampled(len(edges) - 1))
    for axes, name in zip(panels, ("g", "g_0"), strict=True):
        for task_index, content in gradients.items():
            points = compute_normal_quantiles([getattr(record, name).norm ** 2 for record in content.records])
            color = colors.to_rgba(np.array(task_index)) if len(gradients) > 1 else get_color(0)
            axes.plot(*points, linestyle="", marker="o", markersize=3.5, color=color)
        axes.axline((0, 0), slope=1, color=FOREGROUND_COLOR, linewidth=0.8, zorder=0)
        axes.set_xlabel("Normal quantile")
        style_axes(axes, rf"$\Vert {_SYMBOLS[name]} \Vert^2$, standardized")
    if len(gradients) > 1:
        figure.colorbar(colors, ax=panels, label="Task", ticks=MaxNLocator(integer=True), aspect=30).minorticks_off()
    return figure


def compute_normal_quantiles(values: Sequence[float]) -> tuple[list[float], list[float]]:
    """Return the standard normal quantiles and the sorted z-scores, or two empty lists for a constant sample.

    Args:
        values: The sample.
    """
    if len(set(values)) < 2:
        return [], []
    distribution = NormalDist.from_samples(values)
    expected = [NormalDist().inv_cdf((rank + 0.5) / len(values)) for rank in range(len(values))]
    return expected, [distribution.zscore(value) for value in sorted(values)]


def plot_flatness(flatness: Mapping[int, FlatnessFile]) -> Figure:
    """Plot the sharpness, the top eigenvalue and the trace with its standard error, after each measured task.

    Args:
        flatness: The flatness measurements, by task index.
    """
    figure = Figure(figsize=(10, 3), layout="constrained")
    for axes, (metric, title) in zip(figure.subplots(1, 3), _FLATNESS_METRICS.items(), strict=True):
        errors = [content.trace_standard_error for content in flatness.values()] if metric == "trace" else None
        values = replace_none_with_nan([getattr(content, metric) for content in flatness.values()])
        axes.errorbar(list(flatness), values, errors, capsize=3, **get_line_style(0, len(values)))
        axes.axhline(0, color=FOREGROUND_COLOR, linewidth=0.8)
        axes.xaxis.set_major_locator(MaxNLocator(6, integer=True))
        axes.set_xlabel("After task")
        style_axes(axes, title)
    return figure


def plot_loss_landscape(flatness: Mapping[int, FlatnessFile]) -> Figure:
    """Plot the increase of the loss over the slices of the last `MAX_SLICES` measured tasks, on one color scale.

    Args:
        flatness: The flatness measurements, by task index.
    """
    grids = {
        index: np.ma.masked_invalid([replace_none_with_nan(row) for row in flatness[index].slice.losses])
        - flatness[index].loss
        for index in sorted(flatness)[-MAX_SLICES:]
    }
    increases = np.concatenate([grid.compressed() for grid in grids.values()])
    levels = MaxNLocator(16).tick_values(min(increases, default=0), max(increases, default=1))
    row_count, column_count = math.ceil(len(grids) / 3), min(len(grids), 3)
    figure = Figure(figsize=(10, 3.1 * row_count + 0.3), layout="compressed")
    for position, (task_index, grid) in enumerate(grids.items(), 1):
        axes = figure.add_subplot(row_count, column_count, position, aspect="equal", title=f"After task {task_index}")
        offsets = flatness[task_index].slice.offsets
        contours = axes.contourf(offsets, offsets, grid, levels, cmap="YlGnBu")
        axes.plot(0, 0, marker="+", color=get_color(3))
        axes.locator_params(nbins=4)
    figure.colorbar(contours, ax=figure.axes, label="Increase of the loss", aspect=20 * row_count)
    return figure
