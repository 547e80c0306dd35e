import pytest

from hf_cflat import InputError
from hf_cflat.analysis import Run
from hf_cflat.analysis.diagnostic_plots import (
    compute_normal_quantiles,
    plot_flatness,
    plot_gradient_drift,
    plot_loss_landscape,
)
from hf_cflat.analysis.drawing import png
from hf_cflat.formats.diagnostics import FLATNESS, GRADIENTS, FlatnessFile, GradientsFile
from tests.analysis import samples


def test_normal_quantiles_match_closed_form():
    expected, standardized = compute_normal_quantiles([9, 1, 5])
    assert expected == pytest.approx([-0.967422, 0, 0.967422]) and standardized == [-1, 0, 1]
    assert compute_normal_quantiles([2, 2]) == compute_normal_quantiles([]) == ([], [])


def test_steps_of_tasks_are_concatenated():
    first, second = (
        GradientsFile(format_version=2, **samples.make_gradients(*cosines)) for cosines in ((0.1, 0.2), (0.3,))
    )
    lines = plot_gradient_drift({0: first, 2: second}).axes[1].lines
    assert [lines[n].get_xydata().tolist() for n in (0, 4)] == [[[5, 0.1], [10, 0.2]], [[15, 0.3]]]


def test_constant_loss_and_missing_metrics_are_drawn():
    content = FlatnessFile(format_version=2, **samples.make_flatness())
    assert png(plot_loss_landscape({0: content})) and png(plot_flatness({0: content, 2: content}))


def test_run_loads_only_diagnostics_of_finished_tasks(tmp_path):
    run = samples.save_results(tmp_path / "run", samples.make_results())
    for task, content in {
        0: samples.make_gradients(),
        1: samples.make_gradients(0.5),
        3: samples.make_gradients(0.5),
    }.items():
        GRADIENTS.write(run, task, content)
    assert list(Run.load(run).gradients) == [1]
    assert not Run.load((run / "results.json").rename(run / "other.json")).gradients


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"format_version": 99}, "format_version: Version 99"),
        ({"trace": "<b>"}, "trace: Input should be a valid number"),
        ({"slice": {"offsets": [0, 1], "losses": [[1, 1], [1]]}}, "has length 1, not 2"),
    ],
)
def test_invalid_file_is_rejected_by_name(tmp_path, changes, cause):
    run = samples.save_results(tmp_path / "run", samples.make_results())
    FLATNESS.write(run, 0, samples.make_flatness(**changes))
    with pytest.raises(InputError, match=f"flatness-0.json: .*{cause}"):
        Run.load(run)
