import math
import struct

import numpy as np
import pytest

from hf_cflat.analysis import Run, accuracy_plot, png
from hf_cflat.analysis.plots import plot_accuracy_matrix, plot_passes_per_step, plot_step_types
from tests.analysis import samples

# Matplotlib warns of a missing glyph, and of a layout that does not fit.
pytestmark = pytest.mark.filterwarnings("error")


def get_lines(axes):
    return {line.get_label(): [None if math.isnan(y) else y for y in line.get_ydata()] for line in axes.lines}


def get_texts(artists):
    return [artist.get_text() for artist in artists]


def test_unmeasured_accuracy_is_a_gap():
    run = Run("run", samples.make_learn_results())
    assert get_lines(accuracy_plot([run]).axes[0]) == {
        "All tasks so far": [90, 75, None],
        "Newest task": [90, 85, 75],
        "First task": [90, 70, None],
    }
    matrix = plot_accuracy_matrix(run).axes[0]
    cells = {text.get_position(): text.get_text() for text in matrix.texts}
    assert cells == {(0, 0): "90", (0, 1): "70", (1, 1): "85", (2, 2): "75"}
    assert np.argwhere(~matrix.collections[1].get_array().mask).tolist() == [[2, 0], [2, 1]]


def test_run_without_accuracies_is_labeled_not_measured():
    run = Run("run", samples.make_untrained_results() | {"accuracies": [None], "accuracy_matrix": [[None]]})
    figure = accuracy_plot([run])
    assert get_texts(figure.axes[0].texts) == ["Not measured"] and png(figure) and png(plot_accuracy_matrix(run))


def test_passes_are_split_by_step_type():
    run = Run("run", samples.make_results())
    passes_axes, share_axes = plot_step_types(run).axes
    assert list(passes_axes.lines[0].get_ydata()) == [1.6, 1.3, 1.4]
    shares = {bars.get_label(): [bar.get_height() for bar in bars] for bars in share_axes.containers}
    assert shares == {"Anchor": [20, 10, 10], "Shortcut": [30, 40, 0], "Plain": [50, 50, 90]}
    assert [bar.get_y() for bar in share_axes.containers[2]] == [50, 50, 10]
    assert get_lines(plot_passes_per_step([Run("idle", samples.make_untrained_results()), run]).axes[0]) == {
        "2: run": [1.6, 1.3, 1.4]
    }


def test_names_are_literal_and_fall_back_to_numbers():
    # `$\oops$` cannot be drawn as a formula.
    names = ["$\\oops$", "_hidden", "実験", "same", "same", "start" + "-" * 200 + "end"]
    figure = accuracy_plot([Run(name, samples.make_domain_results("$\\oops$", "素描", 0)) for name in names])
    png(figure)
    *short, long = get_texts(figure.axes[0].get_legend().get_texts())
    assert short == ["1: $\\oops$", "2: _hidden", "Run 3", "4: same", "5: same"]
    assert long.startswith("6: start") and long.endswith("end") and len(long) < 40
    assert get_texts(figure.axes[0].get_xticklabels()) == ["0: $\\oops$", "1", "2: 0"]


def test_domain_labels_a_task_only_if_all_runs_agree():
    runs = [Run("run", samples.make_domain_results(*order)) for order in ("abc", "acb")]
    assert get_texts(accuracy_plot(runs).axes[0].get_xticklabels()) == ["0: a", "1", "2"]


@pytest.mark.parametrize(("count", "ticks"), [(1, [0]), (10, list(range(10))), (100, list(range(0, 100, 10)))])
def test_task_ticks_are_few_integers(count, ticks):
    assert list(plot_accuracy_matrix(Run("run", samples.make_untrained_results(count))).axes[0].get_xticks()) == ticks


def test_png_has_no_metadata():
    first, second = (png(accuracy_plot([Run(name, samples.make_results())])) for name in ("one", "other"))
    assert first == second
    chunks, start = set(), 8
    while start < len(first):
        length, chunk_type = struct.unpack_from(">I4s", first, start)
        chunks.add(chunk_type)
        start += length + 12
    assert chunks == {b"IHDR", b"pHYs", b"IDAT", b"IEND"}


def test_balanced_accuracy_is_plotted_where_it_differs():
    results = samples.make_results_with_classes()
    assert get_lines(accuracy_plot([Run("run", results)]).axes[0])["All tasks so far, balanced"] == [90, 75, 60.125]
    results["accuracies"][2] = 60.125
    assert "All tasks so far, balanced" not in get_lines(accuracy_plot([Run("run", results)]).axes[0])
