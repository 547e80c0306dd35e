"""The style, the text labels and the PNG encoding that all plots share."""

import math
from collections.abc import Sequence
from io import BytesIO
from typing import Any

from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.figure import Figure
from matplotlib.font_manager import FontProperties, findfont, get_font
from matplotlib.ticker import MaxNLocator

from hf_cflat.analysis.run import Run

FOREGROUND_COLOR = "#1c2430"
LITERAL_TEXT: dict[str, Any] = {"parse_math": False, "usetex": False}
"""Text properties for user-supplied names. Matplotlib would otherwise parse `$x_1$` as a formula."""

_COLORS = (
    *("#1f6fb5", "#e8790c", "#2a9d4b", "#d1343a", "#8a5fc0"),
    *("#8c564b", "#e06cb8", "#7f7f7f", "#a8a816", "#17b0c4"),
    FOREGROUND_COLOR,
)
_MARKERS = "osD^vPX"
# Per inch of a figure's width, including its margins and legend. Tick labels that exceed it are rotated.
_CHARACTERS_PER_INCH = 7


def png(figure: Figure) -> bytes:
    """Return a figure as a PNG file without metadata, so that equal figures give equal bytes.

    Args:
        figure: The figure, such as the result of `accuracy_plot`.
    """
    file = BytesIO()
    figure.savefig(file, format="png", dpi=160, metadata={"Software": None})
    return file.getvalue()


def get_color(index: int) -> str:
    """Return a color of the cyclic palette.

    Args:
        index: The index of a line or a run.
    """
    return _COLORS[index % len(_COLORS)]


def get_line_style(index: int, point_count: int) -> dict[str, Any]:
    """Return keyword arguments for `Axes.plot`. Markers distinguish lines without color, and show isolated points.

    Args:
        index: The line's index in its plot.
        point_count: The number of points on the line. Many points get smaller markers.
    """
    return {
        "color": get_color(index),
        "linestyle": "solid" if index < len(_COLORS) else "dashed",
        "marker": _MARKERS[index % len(_MARKERS)],
        "markersize": 4.5 if point_count <= 30 else 2,
    }


def replace_none_with_nan(values: Sequence[float | None]) -> list[float]:
    """Return `values` with NaN, which Matplotlib draws as a gap, in place of None.

    Args:
        values: Metrics, of which some may be unmeasured.
    """
    return [math.nan if value is None else value for value in values]


def format_numbered_label(number: int, name: str | None, width: int) -> str:
    """Return a label such as "2: sketch", or only the number if there is no name or the font lacks a character of it.

    Args:
        number: The number that identifies the item.
        name: The item's name.
        width: The maximum length of the name. A longer one is truncated in the middle.
    """
    font = get_font(findfont(FontProperties()))
    if not name or not all(font.get_char_index(ord(character)) for character in name):
        return str(number)
    if len(name) > width:
        name = f"{name[: width // 2]}…{name[-((width - 1) // 2) :]}"
    return f"{number}: {name}"


def style_axes(axes: Axes, y_label: str) -> None:
    """Label the y axis, add a horizontal grid, and hide the top and right spines.

    Args:
        axes: The axes to change.
        y_label: The plotted quantity.
    """
    axes.set_ylabel(y_label)
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(axis="y", color="#e3e6ea")
    axes.set_axisbelow(True)


def label_tasks(axis: Axis, runs: Sequence[Run], title: str) -> None:
    """Put ticks at task indices, and add a task's domain to its label if all runs have the same one.

    Args:
        axis: The axis whose unit is the task index.
        runs: The plotted runs.
        title: The axis label.
    """
    task_count = max(len(run.tasks) for run in runs)
    candidates = MaxNLocator(12, steps=[1, 2, 5, 10], integer=True).tick_values(0, max(task_count - 1, 1))
    ticks = [int(tick) for tick in candidates if 0 <= tick < task_count]
    labels = []
    for tick in ticks:
        domains = {run.tasks[tick].domain for run in runs if tick < len(run.tasks)}
        labels.append(format_numbered_label(tick, domains.pop() if len(domains) == 1 else None, width=16))
    axis.set_ticks(ticks, labels, **LITERAL_TEXT)
    axis.set_label_text(title)
    if axis is axis.axes.xaxis:
        axis.axes.set_xlim(-0.5, task_count - 0.5)
        width_inches = axis.axes.figure.bbox.width / axis.axes.figure.dpi
        if len(labels) * max(map(len, labels)) > _CHARACTERS_PER_INCH * width_inches:
            for label in axis.get_ticklabels():
                label.set(rotation=35, horizontalalignment="right", rotation_mode="anchor")
