import json
import shutil
from pathlib import Path

import pytest

from hf_cflat import ContinualConfig
from hf_cflat.cli import main
from hf_cflat.settings.reader import SettingsReader
from hf_cflat.study.config import read_study_config
from hf_cflat.study.plan import plan_study
from tests.study.conftest import SHORT_RUN_SETTINGS

STUDIES = sorted((Path(__file__).parents[2] / "studies/published").glob("*.yaml"))
TIMM_CONFIG = {"architecture": "vit_tiny", "pretrained_cfg": {"tag": "in1k"}}
STUDY = """
settings: {extends: recipe.yaml, class_order_seed: 1993}
seeds: [0]
grid: {rule: [none, turbo]}
published:
  source: A paper.
  dataset: {classes: 6, train_images: 72, test_images: 30}
  figures:
    - {cell: {rule: none}, avg: 1.5, last: 0.25}
    - {cell: {rule: turbo}, avg: 3}
"""


@pytest.fixture
def run_published(run_study, trained_configs):
    """Runs a study, with a mock that scores 1, on a local model and dataset in place of the recipe's."""
    sources = {"model_name_or_path": "timm/vit_tiny.in1k", "dataset_name": "someone/colors"}
    Path("recipe.yaml").write_text(json.dumps(SHORT_RUN_SETTINGS | sources))

    def run_published(text=STUDY, flags=(), model_config=TIMM_CONFIG):
        Path("model").mkdir(exist_ok=True)
        Path("model/config.json").write_text(json.dumps(model_config))
        return run_study(text, "--model_name_or_path", "model", *flags)

    return run_published


def test_the_table_is_printed_and_can_be_redrawn_from_the_record_alone(run_published, trained_configs, capsys):
    run_published(flags=["--bf16", "--per_device_train_batch_size=4", "--gradient_accumulation_steps=4"])
    assert "none 1 1.50 1.00 -0.50 0.25 1.00 +0.75" in " ".join(capsys.readouterr().out.split())
    shutil.rmtree("out/runs")
    main(["report", "out"])
    page = Path("out/report/report.md").read_text(encoding="utf-8")
    assert "| turbo | 1 | 3.00 | 1.00 | -2.00 | - | 1.00 | - |" in page and "Source: A paper." in page
    assert "Not a reproduction" not in page and len(trained_configs) == 2


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({"flags": ["--image_size=8", "--max_train_samples_per_class=2"]}, "image_size, max_train_samples_per_class"),
        ({"flags": ["--per_device_train_batch_size=4"]}, "per_device_train_batch_size"),
        ({"flags": ["--eval_split_name=train"]}, "dataset_name, eval_split_name"),
        ({"text": STUDY.replace("1993", "1993, max_steps: 1")}, "max_steps"),
        ({"text": STUDY.replace(", class_order_seed: 1993", "")}, "class_order_seed"),
        ({"text": STUDY.replace("72", "73")}, "dataset_name"),
        ({"text": STUDY.replace("  dataset:", "  # ")}, "dataset_name"),
        ({"model_config": TIMM_CONFIG | {"pretrained_cfg": {"tag": "in21k"}}}, "model_name_or_path"),
        ({"model_config": TIMM_CONFIG | {"model_args": {"depth": 1}}}, "model_name_or_path"),
        ({"model_config": {"model_type": "vit"}}, "model_name_or_path"),
    ],
)
def test_a_changed_recipe_is_no_reproduction(run_published, capsys, changes, expected):
    run_published(**changes)
    text = " ".join(capsys.readouterr().out.split())
    assert "none omitted 1.50 - - 0.25 - -" in text and f"differ from the recipe in {expected}." in text


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("rule: turbo", "rule: sam", "line 10: Give each figure a cell"),
        ("rule: turbo", "rule: none", "a cell of its own"),
        (", avg: 3", "", "avg or last"),
        ("avg: 3", "avg: 300", "from 0 to 100"),
        ("avg: 3", "mean: 3", "not a key of a figure"),
        ("  source: A paper.", "", "a source"),
        ("classes: 6, ", "", "an integer for each"),
        ("recipe.yaml", "short.yaml", "needs a recipe"),
    ],
)
def test_invalid_figures_are_rejected_before_training(run_published, trained_configs, capsys, old, new, message):
    with pytest.raises(SystemExit, match="2"):
        run_published(STUDY.replace(old, new))
    assert message in capsys.readouterr().err and not trained_configs


@pytest.mark.parametrize("path", STUDIES, ids=lambda path: path.stem)
def test_every_published_study_runs_its_recipe_unchanged(path, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)  # Where no recipe's dataset is a local directory, which planning would hash.
    reader = SettingsReader([ContinualConfig], "", "", "")
    plan = plan_study(read_study_config(path, reader.names), reader, {"use_cpu": True})
    assert not any(figure.deviations for figure in plan.header.published.figures)
    assert all(path.stem.endswith(cell.settings["method"]) for cell in plan.cells)
