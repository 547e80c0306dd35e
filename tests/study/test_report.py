import json
import subprocess
import sys
from itertools import combinations
from pathlib import Path

import pytest
from markdown_it import MarkdownIt
from matplotlib.backends.backend_agg import FigureCanvasAgg
from scipy.stats import ttest_rel

from hf_cflat.cli import main
from hf_cflat.study.comparison import compare_cells, compute_difference, compute_gains, compute_mean, count_diverged
from hf_cflat.study.plot import plot_gains
from hf_cflat.study.results import RunRecord, StudyRecord

DIVERGED = "diverged"


def make_study(**scores):
    """Returns a study from each rule's Avg by seed. None is an unfinished run."""
    runs = [
        RunRecord(labels={"rule": rule}, seed=seed, digest="digest", diverged=True)
        if score == DIVERGED
        else RunRecord(labels={"rule": rule}, seed=seed, digest="digest", avg=score, last=score / 2, passes=2.0)
        for rule, row in scores.items()
        for seed, score in enumerate(row)
        if score is not None
    ]
    seeds = list(range(max(map(len, scores.values()))))
    return StudyRecord(
        axes={"rule": list(scores)}, baseline={"rule": next(iter(scores))}, seeds=seeds, scored_on="test", runs=runs
    )


def test_interval_equals_paired_t_test():
    plain, turbo = [70.0, 80.5, 61.25, 75.0], [71.0, 83.0, 61.0, 77.5]
    row = compare_cells(make_study(none=plain, turbo=turbo))[0].rows[1]
    mean, margin = compute_difference(row.runs, row.baseline_runs, "avg")
    assert (mean - margin, mean + margin) == pytest.approx(ttest_rel(turbo, plain).confidence_interval())


def test_only_seeds_that_both_cells_have_are_paired():
    study = make_study(none=[10, None, 30, 40, DIVERGED], a=[11, 99, DIVERGED, 43, 99], b=[None, 5, 32], c=[None, 1])
    baseline, a, b, c = (row.runs for row in compare_cells(study)[0].rows)
    assert (compute_gains(a, baseline, "avg"), compute_mean(a, "avg"), count_diverged(a)) == ([1, 3], 63, 1)
    assert compute_difference(a, baseline, "avg") == pytest.approx((2, 12.7062), abs=1e-4)
    assert (compute_difference(b, baseline, "avg"), compute_difference(c, baseline, "avg")) == ((2, None), None)


def test_each_combination_of_the_other_axes_has_its_own_baseline():
    scores = {"ax": 1, "ay": 3, "bx": 10, "by": 15}
    runs = [RunRecord(labels={"m": m, "r": r}, seed=0, digest="", avg=score) for (m, r), score in scores.items()]
    study = StudyRecord(
        axes={"m": ["a", "b"], "r": ["x", "y"]}, baseline={"r": "x"}, seeds=[0], scored_on="test", runs=runs
    )

    def list_gains(**baseline):
        tables = compare_cells(study.replace_baseline(baseline))
        return [[compute_gains(row.runs, row.baseline_runs, "avg")[0] for row in table.rows] for table in tables]

    assert list_gains(r="x") == [[0, 2], [0, 5]]
    assert list_gains(m="b") == [[-9, 0], [-12, 0]]
    assert list_gains(r="y", m="a") == [[-2, 0, 7, 12]]


def test_report_from_study_json_imports_no_torch(tmp_path):
    make_study(none=[1, 2, 3], cflat=[3, 4, 5], turbo=[4, 5, DIVERGED]).save(tmp_path / "rules.json")
    command = [sys.executable, "-X", "importtime", "-m", "hf_cflat", "report", str(tmp_path / "rules.json")]
    process = subprocess.run([*command, "--baseline", "rule=cflat"], check=True, capture_output=True, text=True)
    assert "torch" not in {line.rpartition("|")[2].strip() for line in process.stderr.splitlines()}
    page = (tmp_path / "report/report.md").read_text(encoding="utf-8")
    assert "| turbo | 2 of 3, 1 diverged | 4.50 | +1.00 ± 0.00 | 2.25 | +0.50 ± 0.00 | 2 | 2.00 |" in page
    assert "+1.00 ± 0.00" in process.stdout and (tmp_path / "report/gain-1.png").is_file()


@pytest.mark.parametrize(
    ("balanced_last", "expected"), [(43, "| 97.00 | baseline | 43.00 |"), (97, "| 97.00 | baseline | - |")]
)
def test_balanced_accuracy_is_shown_where_it_differs(tmp_path, balanced_last, expected):
    run = RunRecord(labels={"rule": "none"}, seed=0, digest="", last=97, balanced_last=balanced_last)
    make_study(none=[None]).model_copy(update={"runs": [run]}).save(tmp_path / "study.json")
    main(["report", str(tmp_path)])
    assert expected in (tmp_path / "report/report.md").read_text(encoding="utf-8")


def test_published_studies_load_and_save_without_loss(tmp_path):
    paths = list(Path(__file__).parents[2].glob("studies/**/study.json"))
    assert paths
    for path in paths:
        StudyRecord.load(path).save(tmp_path / "copy.json")
        original, copy = (json.loads(file.read_bytes()) for file in (path, tmp_path / "copy.json"))
        assert copy | {"format_version": None} == original | {"format_version": None}


def test_labels_are_escaped_in_several_studies(tmp_path, capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "200")
    labels = ["[/bold]", "a|b", "<i>x</i>", r"$\nope$", "_a_ *b* `c`", "&amp;", "鳥"]
    make_study(**{label: [1, 2] for label in labels}).save(tmp_path / "odd.json")
    make_study(none=[None]).save(tmp_path / "study.json")
    main(["report", str(tmp_path / "odd.json"), str(tmp_path), "--output_dir", str(tmp_path / "out")])
    tokens = MarkdownIt().enable("table").parse((tmp_path / "out/report.md").read_text(encoding="utf-8"))
    texts = [token.children[0].content for token in tokens if token.children]
    printed = capsys.readouterr().out
    assert all(label in texts and label in printed for label in labels) and "0 of 1" in texts


def test_labels_of_equal_points_do_not_overlap():
    figure = plot_gains(make_study(**{f"rule number {number}": [1, 2] for number in range(16)}))
    FigureCanvasAgg(figure).draw()
    boxes = [text.get_window_extent() for text in figure.axes[-1].get_legend().get_texts()]
    assert len(boxes) == 16 and not any(a.overlaps(b) for a, b in combinations(boxes, 2))
    assert all(box.x1 <= figure.bbox.x1 and box.y0 >= 0 for box in boxes)


@pytest.mark.parametrize(
    ("old", "new", "flags", "message"),
    [
        ("", "", ["--baseline", "rule=sam"], "Use one of: none, turbo"),
        ("", "", ["--baseline", "turbo"], "AXIS=LABEL"),
        ("", "", ["elsewhere"], "not a study"),
        ('"avg": 1.0', '"avg": "x"', [], "runs[0].avg: Input should be a valid number"),
        ('"avg": 1.0', '"avg": NaN', [], "runs[0].avg: Input should be a finite number"),
        ('"seed": 1', '"seed": "1"', [], "runs[1].seed"),
        ('"runs"', '"other"', [], "runs: Field required"),
        ('"seeds": [0, 1]', '"seeds": []', [], "seeds: List should have at least 1 item"),
        ('"baseline": {"rule": "none"}', '"baseline": {"rule": "sam"}', [], "Use one of: none, turbo"),
        ('"seed": 1', '"seed": 0', [], "listed twice"),
        ('"format_version": ', '"format_version": 9', [], "Upgrade"),
        ("]", "", [], "Cannot read"),
    ],
)
def test_invalid_input_is_rejected(tmp_path, capsys, old, new, flags, message):
    file = tmp_path / "study.json"
    make_study(none=[1, 2], turbo=[3, 4]).save(file)
    file.write_text(file.read_text().replace(old, new))
    with pytest.raises(SystemExit, match="2"):
        main(["report", str(tmp_path), *flags])
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line
