import subprocess
import sys
from base64 import b64decode
from html.parser import HTMLParser
from pathlib import Path

import pytest

from hf_cflat.analysis import Run, write_report
from hf_cflat.cli import main
from hf_cflat.errors import InputError
from hf_cflat.formats.diagnostics import FLATNESS, GRADIENTS
from tests.analysis import samples


class Page(HTMLParser):
    """A page's tags, its text, and the rows of its tables by class, without their headings."""

    def __init__(self, path):
        super().__init__()
        self.tags, self.text, self.tables = [], "", {}
        self.source = path.read_text(encoding="utf-8")
        self.feed(self.source)

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))
        if tag == "table":
            self.rows = self.tables.setdefault(dict(attributes)["class"], [])
        elif tag == "tr":
            self.row = []
        elif tag == "td":
            self.cell_start = len(self.text)

    def handle_endtag(self, tag):
        if tag == "td":
            self.row.append(" ".join(self.text[self.cell_start :].split()))
        elif tag == "tr" and self.row:
            self.rows.append(self.row)

    def handle_data(self, data):
        self.text += data


@pytest.fixture
def mock_png(monkeypatch):
    """Skip the drawing, which takes most of a report's time."""
    monkeypatch.setattr("hf_cflat.analysis.report.png", lambda figure: b"image")


@pytest.fixture
def render_page(tmp_path, mock_png):
    return lambda *contents, name="run": Page(write_report([Run(name, results) for results in contents], tmp_path))


def test_command_writes_self_contained_page_without_importing_torch(tmp_path):
    directory = samples.save_results(tmp_path / "birds", samples.make_results_with_classes())
    command = [sys.executable, "-X", "importtime", "-m", "hf_cflat", "report", str(directory)]
    process = subprocess.run(command, check=True, capture_output=True, text=True)
    imported = {line.rpartition("|")[2].strip() for line in process.stderr.splitlines()}
    assert "matplotlib.figure" in imported and not imported & {"torch", "matplotlib.pyplot"}
    assert process.stdout == f"{directory / 'report' / 'report.html'}\n"

    page = Page(directory / "report" / "report.html")
    sources = [attributes["src"] for _, attributes in page.tags if "src" in attributes]
    files = [(directory / "report" / f"{name}.png").read_bytes() for name in ("accuracy", "matrix-1", "passes-1")]
    assert [b64decode(source.removeprefix("data:image/png;base64,")) for source in sources] == files
    assert all(attributes.get("href", "#").startswith("#") and tag != "script" for tag, attributes in page.tags)
    assert not any(text in page.source for text in (str(tmp_path), "/home/ada", "\\Users", "url(", "@import"))
    assert "model vit" in page.text and "data photos" in page.text


def test_format_1_results_are_rendered(render_page):
    page = render_page(samples.make_results())
    assert page.tables["summary"] == [
        ["run", "icarl", "turbo", "3", "4", "75.00", "60.00", "not measured", "not measured", "32.50", "1.40", "250.0"]
    ]
    assert page.tables["tasks"][1] == [
        "1",
        "cat",
        "3",
        "75.00",
        "not measured",
        "85.00",
        "70.00",
        "10",
        "8",
        "2",
        "1.30",
    ]
    assert "no per-class accuracies" in page.text


def test_classes_are_ranked_by_accuracy_drop(render_page):
    assert render_page(samples.make_results_with_classes()).tables["class-drops"] == [
        ["bee", "90.0 after task 1", "40.0 after task 2", "50.0", ""],
        ["ant", "100.0 after task 0", "70.0 after task 2", "30.0", ""],
        ["cat", "85.0 after task 1", "55.5 after task 2", "29.5", ""],
    ]


def test_only_ten_largest_drops_are_listed(render_page):
    rows = [[100.0] * (task + 1) for task in range(12)] + [[50.0 - label for label in range(13)]]
    page = render_page(samples.make_untrained_results(13) | {"class_accuracies": rows})
    assert [row[0] for row in page.tables["class-drops"]] == [f"class {label}" for label in range(11, 1, -1)]


def test_unmeasured_metrics_are_not_shown_as_zero(render_page):
    page = render_page(samples.make_learn_results())
    assert page.tables["summary"][0][5:10] == ["not measured"] * 5
    assert page.tables["tasks"][2][3:7] == ["not measured", "not measured", "75.00", "not measured"]
    assert page.tables["class-drops"] == [["bee", "90.0 after task 1", "60.0 after task 2", "30.0", ""]]
    assert "exemplar" not in page.text
    assert "missing for 1 of the 3 tasks" in page.text


def test_domains_are_listed(render_page):
    page = render_page(samples.make_domain_results("photo", "<b>", 0))
    assert [row[1:4] for row in page.tables["tasks"]] == [
        ["photo", "ant bee", "2"],
        ["<b>", "none", "2"],
        ["0", "none", "2"],
    ]
    assert [row[0] for row in page.tables["class-drops"]] == ["ant"] and "harder domain" in page.text


def test_single_task_without_training(render_page, tmp_path):
    page = render_page(samples.make_untrained_results() | {"class_accuracies": [[60.0]]})
    assert page.tables["summary"][0][9:] == ["one task", "no training", "no training"]
    assert "No class was measured twice" in page.text and not list(tmp_path.glob("passes*"))


def test_names_are_escaped(render_page):
    names = ("<script>", "{{x}}", '"><script>a|b', "東京 $x_1$")
    page = render_page(samples.make_results_with_classes(names=names), name="</title><script>")
    assert "script" not in {tag for tag, _ in page.tags}
    assert page.tables["summary"][0][0] == "</title><script>"
    assert [row[0] for row in page.tables["class-drops"]] == ["{{x}}", "<script>", '"><script>a|b']
    assert page.tables["tasks"][2][1] == "東京 $x_1$"


def test_runs_with_different_tasks_get_a_warning(render_page):
    assert (
        "not directly comparable"
        in render_page(samples.make_untrained_results(1), samples.make_untrained_results(2)).text
    )


def test_runs_with_equal_names_are_numbered(tmp_path, monkeypatch, capsys, mock_png):
    monkeypatch.chdir(tmp_path)
    samples.save_results(Path("a/run"), samples.make_results())
    samples.save_results(Path("b/run"), samples.make_results() | {"last_accuracy": 61.0})
    main(["report", "a/run", "b/run/results.json"])
    assert Path(capsys.readouterr().out.strip()) == Path("report/report.html")
    page = Page(Path("report/report.html"))
    assert [(*row[:2], row[7]) for row in page.tables["summary"]] == [("1", "run", "60.00"), ("2", "run", "61.00")]
    assert "not directly comparable" not in page.text
    plots = {"accuracy", "passes", "matrix-1", "matrix-2", "passes-1", "passes-2"}
    assert {path.stem for path in Path("report").glob("*.png")} == plots


def test_report_replaces_only_unedited_report_files(render_page, tmp_path):
    render_page(samples.make_untrained_results(), samples.make_untrained_results(), samples.make_untrained_results())
    (tmp_path / "copy.png").write_bytes((tmp_path / "accuracy.png").read_bytes())
    (tmp_path / "matrix-3.png").write_text("edited")
    assert len(render_page(samples.make_untrained_results()).tables["summary"]) == 1
    assert {path.stem for path in tmp_path.glob("*.png")} == {"accuracy", "matrix-1", "matrix-3", "copy"}


@pytest.mark.parametrize(("name", "has_earlier_report"), [("accuracy.png", False), ("report.html", True)])
def test_user_file_is_never_overwritten(render_page, tmp_path, name, has_earlier_report):
    if has_earlier_report:
        render_page(samples.make_untrained_results())
    (tmp_path / name).write_text("mine")
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    with pytest.raises(InputError, match=name):
        render_page(samples.make_untrained_results())
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ([], "RUN"),
        (["run", "--output"], "--output"),
        (["run", "absent"], "Cannot read absent"),
        (["run", "--output_dir", "run/results.json"], "Cannot write the report in run/results.json"),
    ],
)
def test_invalid_arguments_give_one_line_error(tmp_path, monkeypatch, capsys, mock_png, flags, cause):
    monkeypatch.chdir(tmp_path)
    samples.save_results(Path("run"), samples.make_untrained_results())
    with pytest.raises(SystemExit, match="2"):
        main(["report", *flags])
    (line,) = capsys.readouterr().err.splitlines()
    assert cause in line and not Path("report").exists()


def test_balanced_accuracy_is_derived_from_class_accuracies(render_page, tmp_path):
    page = render_page(samples.make_results_with_classes(), samples.make_results())
    # The means of the rows are 90, 75 and 60.125.
    assert [row[8:10] for row in page.tables["summary"]] == [["75.04", "60.12"], ["not measured"] * 2]
    assert [row[4] for row in page.tables["tasks"][:3]] == ["90.00", "75.00", "60.12"]
    assert (tmp_path / "balanced-accuracy.png").is_file()


def test_diagnostics_are_rendered(tmp_path, mock_png):
    directory = samples.save_results(tmp_path / "run", samples.make_results())
    GRADIENTS.write(directory, 0, samples.make_gradients(0.5))
    FLATNESS.write(directory, 1, samples.make_flatness(num_weights=1234))
    page = Page(write_report([Run.load(directory)], tmp_path))
    assert page.tables["flatness"] == [["1", "1", "1,234", "1", "1", "1", "did not converge", "1 ± 0"]]
    assert "5 steps earlier" in page.text
