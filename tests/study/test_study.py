import gc
import json
import re
import shutil
from pathlib import Path

import pytest
from filelock import FileLock

import hf_cflat
from hf_cflat import ContinualLearner
from hf_cflat.cli import main
from hf_cflat.continual.run_directory import RunDirectory
from hf_cflat.data import read_train_and_test
from hf_cflat.study import runner
from hf_cflat.study.cell import Cell
from hf_cflat.study.results import CellId, StudyRecord, extract_metrics
from tests import tiny

RULES = "seeds: [3, 4]\ngrid: {rule: [none, turbo]}\n"
REPOSITORY_ROOT = Path(__file__).parents[2]


def test_resumed_study_run_equals_train_command(run_study, flags, monkeypatch):
    text = "seeds: [3]\ngrid: {rule: [none, turbo]}\nkeep_models: true"
    with monkeypatch.context() as patch, pytest.raises(SystemExit, match="130"):
        interrupt = tiny.InterruptCallback(10)  # Inside the second run's second task.
        patch.setattr(runner, "ContinualLearner", lambda args: ContinualLearner(args, [interrupt]))
        run_study(text)
    assert len(StudyRecord.load("out").runs) == 1 and list(Path().glob("out/runs/turbo-*/task-0"))
    _, run = run_study(text).runs
    main(["train", "--config=short.yaml", *flags, "--rule=turbo", "--seed=3", "--class_order_seed=3", "--output_dir=a"])
    tiny.assert_same_tasks(next(Path().glob("out/runs/turbo-*/task-1")), "a/task-1")
    expected, untimed = extract_metrics(json.loads(Path("a/results.json").read_bytes())), {"images_per_second": 0}
    assert run.metrics | untimed == expected | untimed and {"nme_avg", "balanced_last"} < expected.keys()


def test_diverged_run_is_recorded_and_models_are_deleted(run_study, tmp_path):
    record = run_study(
        "seeds: [0]\ngrid: {learning_rate: [1e30, 1e-3]}", "--validation_fraction=0.25", "--save_steps=1"
    )
    assert {run.labels["learning_rate"]: run.diverged for run in record.runs} == {"1e30": True, "1e-3": False}
    assert not any(type(instance) is ContinualLearner for instance in gc.get_objects())
    assert record.scored_on == "validation" and not list(Path("out").rglob("*.safetensors"))
    assert list(Path("out").rglob("results.json")) and tmp_path.anchor not in Path("out/study.json").read_text()


def test_study_json_determines_pending_runs(run_study, trained_configs, color_dataset_directory):
    run_study(RULES)
    assert [(args.seed, args.class_order_seed, args.rule) for args in trained_configs] == [
        (seed, seed, rule) for seed in (3, 4) for rule in ("none", "turbo")
    ]
    shutil.rmtree("out/runs")
    shutil.copytree(color_dataset_directory, "moved")
    record = run_study("seeds: [4, 5]\ngrid: {rule: [sam, none]}", "--dataset_name=moved", "--logging_steps=3")
    assert [(args.seed, args.rule) for args in trained_configs[4:]] == [(4, "sam"), (5, "sam"), (5, "none")]
    assert len(record.runs) == 7 and list(record.get_runs(CellId(labels={"rule": "none"}))) == [4, 5]


def test_changed_settings_are_rejected(run_study, trained_configs, capsys, checkpoints):
    run_study(RULES)
    before = tiny.read_files("out")
    for text, extra_flags, message in [
        (RULES.replace("3, 4", "5"), ["--rho=0.3"], "rule=none with other settings"),
        (RULES, ["--model_name_or_path", checkpoints["dinov2"]], "other settings"),
        (RULES, ["--dataset_name", tiny.write_class_directories("images", ["red"], 1)], "other settings"),
        (RULES, ["--class_directory_depth=2"], "other settings"),
        ("seeds: [3]\ngrid: {rho: [0.1]}", [], "axes rule, not rho"),
    ]:
        with pytest.raises(SystemExit, match="2"):
            run_study(text, *extra_flags)
        assert message in capsys.readouterr().err and tiny.read_files("out") == before


def test_runs_are_added_only_by_a_release_with_the_same_defaults(run_study, trained_configs, capsys, monkeypatch):
    monkeypatch.setattr(hf_cflat, "__version__", "0.6.0")
    run_study(RULES)
    monkeypatch.setattr(hf_cflat, "__version__", "0.6.1")
    record = run_study(RULES.replace("3, 4", "3, 5"))
    assert {(run.seed, run.release) for run in record.runs} == {(3, "0.6.0"), (4, "0.6.0"), (5, "0.6.1")}
    monkeypatch.setattr(hf_cflat, "__version__", "0.7.0")
    assert run_study(RULES).runs == record.runs
    files_before = tiny.read_files("out")
    with pytest.raises(SystemExit, match="2"):
        run_study("seeds: [3]\ngrid: {rule: [sam]}")
    assert "0.6.0, whose defaults differ from those of 0.7.0. Choose another output_dir" in capsys.readouterr().err
    assert tiny.read_files("out") == files_before and len(trained_configs) == 6


def test_study_without_recorded_releases_takes_no_new_run(run_study, trained_configs, capsys):
    header = {"format_version": 2, "axes": {"rule": ["none"]}, "baseline": {"rule": "none"}, "seeds": [3]}
    run = {"labels": {"rule": "none"}, "seed": 3, "digest": "5c1f0e7a9b", "avg": 81.25, "last": 72.5}
    Path("out").mkdir()
    Path("out/study.json").write_text(json.dumps(header | {"scored_on": "test", "runs": [run]}))
    with pytest.raises(SystemExit, match="2"):
        run_study(RULES)
    assert "runs of hf_cflat 0.5.0 or earlier" in capsys.readouterr().err and not trained_configs


def test_unfinished_run_of_another_release_is_not_resumed(run_study, trained_configs, monkeypatch):
    for version in ("0.6.0", "0.6.1", "0.7.0"):
        monkeypatch.setattr(hf_cflat, "__version__", version)
        run_study("seeds: [3]\ngrid: {rule: [none]}")
        Path("out/study.json").unlink()
    first, patch_release, minor_release = (config.output_dir for config in trained_configs)
    assert first == patch_release != minor_release


def test_all_seeds_hold_out_the_same_test_images(checkpoints, tmp_path):
    directory = tiny.write_class_directories(tmp_path / "images", ["red", "green"])
    cell = Cell.build(CellId(labels={}), {"model_name_or_path": checkpoints["vit"], "dataset_name": directory})
    configs = [cell.create_config(seed, tmp_path / "run") for seed in range(3)]
    test_sets = [read_train_and_test(None, args, args.class_order_seed)[1].images for args in configs]
    assert len({tuple(images.encoded(range(len(images)))) for images in test_sets}) == 1


def test_digest_covers_the_files_of_image_directory_and_not_its_path(checkpoints, tmp_path):
    (tmp_path / "labels.csv").write_text("image,label\nred/0.png,red\n")
    settings = {"model_name_or_path": checkpoints["vit"], "dataset_name": str(tmp_path / "labels.csv")}
    digests = []
    for name, seed in [("original", 0), ("copy", 0), ("changed", 1)]:
        tiny.write_class_directories(tmp_path / name, ["red"], 1, seed)
        digests.append(Cell.build(CellId(labels={}), settings | {"image_directory": name}).digest)
    assert digests[0] == digests[1] != digests[2]


def test_digest_covers_the_images_that_a_label_file_lists(checkpoints, tmp_path):
    digests = []
    for index, seed in enumerate([0, 0, 1]):
        directory = Path(tiny.write_class_directories(tmp_path / str(index), ["red"], 1, seed))
        tiny.write_class_directories(directory / "unlisted", ["green"], 1, index)
        (directory / "labels.csv").write_text("image,label\nred/0.png,red\n")
        settings = {"model_name_or_path": checkpoints["vit"], "dataset_name": str(directory / "labels.csv")}
        digests.append(Cell.build(CellId(labels={}), settings).digest)
    assert digests[0] == digests[1] != digests[2]


def test_run_locked_by_another_process_is_skipped(run_study, trained_configs, capsys):
    run_study(RULES, output_name="first")
    Path("out/runs").mkdir(parents=True)
    with FileLock(f"out/runs/.{Path(trained_configs[1].output_dir).name}.lock"):
        assert len(run_study(RULES).runs) == 3 and "other processes: 1" in capsys.readouterr().err
    run_study(RULES)
    assert len(trained_configs) == 8 and Path("out/study.json").read_bytes() == Path("first/study.json").read_bytes()


def test_interrupted_deletion_is_completed_and_kept_models_remain(run_study, trained_configs, monkeypatch):
    def raise_interrupt(self):
        raise KeyboardInterrupt

    run_study("seeds: [3]\ngrid: {rule: [none]}\nkeep_models: yes")
    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        patch.setattr(RunDirectory, "delete_models", raise_interrupt)
        run_study(RULES)
    notes = Path(trained_configs[1].output_dir, "task-notes.txt")
    notes.touch()
    run_study(RULES)
    assert len(trained_configs) == 4 and set(Path().glob("out/runs/*/task-*")) == {
        notes,
        Path(trained_configs[0].output_dir, "task-0"),
    }


def test_setting_precedence_and_literal_labels(run_study, trained_configs):
    Path("recipe.yaml").write_text("{method: wa, rho: 0.9, num_tasks: 6, dataset_name: other, seed: 1, rule: sam}")
    text = """
settings: {extends: short.yaml, rho: 0.2, class_order_seed: 7, weight_decay: 0.1}
seeds: [5]
grid:
  kind: {off: , no: {extends: recipe.yaml, weight_decay: 1e-3}}
  rule: [none]
  shuffle_classes: [off]
"""
    record = run_study(text, "--weight_decay=0.5")
    assert record.axes["kind"] == ["off", "no"] and record.baseline == {"shuffle_classes": "off"}
    assert [(args.method, args.num_tasks, args.weight_decay) for args in trained_configs] == [
        ("icarl", 2, 0.5),
        ("wa", 6, 1e-3),
    ]
    for args in trained_configs:
        assert (args.seed, args.class_order_seed, args.rho, args.rule, args.shuffle_classes) == (5, 7, 0.2, "none", 0)
        assert args.dataset_name != "other"


def test_documented_study_runs(run_study, trained_configs):
    page = (REPOSITORY_ROOT / "docs/experiments.md").read_text(encoding="utf-8")
    (text,) = re.findall(r"```yaml\n# rules.yaml\n(.*?)```", page, re.DOTALL)
    text = text.replace(", 1, 2, 3, 4", "")
    assert len(run_study(text).runs) == 6 + 3 + 1  # The cells, the joint baseline's tuning runs, and its own run.


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("seeds: [0]", "Give a grid"),
        ("grid: {rule: [none]}", "Give seeds"),
        (RULES + "baselin: x", "Did you mean baseline?"),
        (RULES + "seeds: [1]", "line 4: 'seeds' is given twice"),
        (RULES + "baseline: {rule: sam}", "Use one of: none, turbo"),
        (RULES + "baseline: none", "{axis: label}"),
        (RULES + "keep_models: maybe", "true or false"),
        (RULES + "settings: {seed: 1}", "under `seeds`"),
        (RULES + "settings: {overwrite_output_dir: true}", "To repeat the study"),
        (RULES + "settings: {push_to_hub: true}", "one repo"),
        (RULES + "joint: true", "mapping of settings, grid"),
        (RULES + "joint: {settings: {rho: 1}}", "Give joint a grid"),
        (RULES + "joint: {learning_rate: [1]}", "not a key of joint"),
        (RULES + "joint: {grid: {num_tasks: [1]}}", "takes num_tasks from the cells"),
        (RULES + "joint: {grid: {seed: [1]}}", "under `seeds`"),
        (RULES + "joint: {grid: {learning_rate: [-1]}}", "joint: learning_rate=-1.0"),
        ("seeds: [0]\ngrid: {lr_scheduler_type: [cosine, cosine_with_min_lr]}", "Cannot use lr_scheduler_type"),
        ("seeds: [1, 01]\ngrid: {rule: [none]}", "seed 1 is given twice"),
        ("seeds: [-1]\ngrid: {rule: [none]}", "an integer"),
        ("seeds: [0]\ngrid: {rule: []}", "one value or more"),
        ("seeds: [0]\ngrid: {rule: none}", "one value or more"),
        ("seeds: [0]\ngrid: {rhoo: [1]}", "Did you mean rho?"),
        ("seeds: [0]\ngrid: {rho: [0.1, -1]}", "cell rho=-1: rho=-1.0"),
        ("seeds: [0]\ngrid: {rho: [0.1, 1e-1]}", "same settings as rho=0.1"),
        ("seeds: [0]\ngrid: {rho: [0.1], x: {a: {rho: 0.1}}}", "rho and x both set rho"),
        ("seeds: [0]\ngrid: {rule: {none: {}, turbo: {rule: turbo}}}", "Set rule under 'none'"),
        ("seeds: [0]\ngrid: {lr_milestones: [[1, 2]]}", "one line of text"),
        ("seeds: [0]\ngrid: {validation_fraction: [0, 0.2]}", "two studies"),
        ("seeds: [0]\ngrid: {dataset_name: [a, b]}", "--dataset_name would change nothing"),
    ],
)
def test_invalid_file_is_rejected_before_any_write(run_study, capsys, text, message):
    with pytest.raises(SystemExit, match="2"):
        run_study(text)
    assert message in capsys.readouterr().err and not Path("out").exists()
