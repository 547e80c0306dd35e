"""The plot of each cell's accuracy gain over its baseline, against its passes per step."""

from typing import Any, NamedTuple

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from hf_cflat.analysis.drawing import FOREGROUND_COLOR, LITERAL_TEXT, format_numbered_label, get_line_style, style_axes
from hf_cflat.study.comparison import (
    COMPARED_METRICS,
    Comparison,
    Difference,
    compare_cells,
    compute_difference,
    compute_mean,
    count_diverged,
)
from hf_cflat.study.results import StudyRecord, format_labels

_PANELS_WIDTH_INCHES = 9.0
_INCHES_PER_LABEL = 0.24
_INCHES_PER_CHARACTER = 0.08


class _Point(NamedTuple):
    row_index: int
    label: str
    passes: float
    gain: Difference


def plot_gains(study: StudyRecord) -> Figure | None:
    """Return a panel for Avg and one for Last for each table, or None if no cell has both passes and a pair.

    Args:
        study: The study, finished or not.
    """
    tables = [(number, table) for number, table in enumerate(compare_cells(study), 1) if _list_points(table, "avg")]
    if not tables:
        return None
    points_by_table = [_list_points(table, "avg") for _, table in tables]
    label_length = max(len(point.label) for points in points_by_table for point in points)
    width = _PANELS_WIDTH_INCHES + _INCHES_PER_CHARACTER * label_length
    height = max(3.2, 1.0 + _INCHES_PER_LABEL * max(map(len, points_by_table)))
    figure = Figure(figsize=(width, height * len(tables)), layout="constrained")
    grid = figure.subplots(len(tables), len(COMPARED_METRICS), squeeze=False)
    for (number, table), panels in zip(tables, grid, strict=True):
        for axes, (metric, title) in zip(panels, COMPARED_METRICS.items(), strict=True):
            _draw_points(axes, _list_points(table, metric))
            style_axes(axes, f"Gain in {study.scored_on} {title} (points)")
        if table.shared_labels:
            table_title = format_numbered_label(number, format_labels(table.shared_labels), width=56)
            panels[0].set_title(table_title, loc="left", size=11, **LITERAL_TEXT)
        # The legend is outside the panels: cells often coincide, and labels at their points would overlap.
        for text in panels[-1].legend(loc="upper left", bbox_to_anchor=(1.02, 1), frameon=False).get_texts():
            text.set(**LITERAL_TEXT)
    return figure


def _list_points(table: Comparison, metric: str) -> list[_Point]:
    points = []
    for index, row in enumerate(table.rows):
        passes = compute_mean(row.runs, "passes")
        gain = compute_difference(row.runs, row.baseline_runs, metric)
        if passes is None or gain is None:
            continue
        label = format_numbered_label(index + 1, row.name, width=36)
        if row.is_baseline:
            label, gain = f"{label} (baseline)", Difference(0, None)
        if count_diverged(row.runs):
            label += f" ({count_diverged(row.runs)} diverged)"
        points.append(_Point(index, label, passes, gain))
    return points


def _draw_points(axes: Axes, points: list[_Point]) -> None:
    axes.axhline(0, color=FOREGROUND_COLOR, linewidth=0.8)
    for point in points:
        style: dict[str, Any] = {**get_line_style(point.row_index, 1), "linestyle": "none", "markersize": 6}
        axes.errorbar(point.passes, point.gain.mean, point.gain.margin, capsize=3, label=point.label, **style)
    axes.set_xlabel("Passes per step")
    axes.margins(0.1)
