"""`learn`, `evaluate`, `predict`, `export` and `push`, and the tutorial that uses them."""

import json
import re
import shlex
from contextlib import nullcontext
from pathlib import Path

import pytest

from hf_cflat import ContinualLearner
from hf_cflat.cli import main
from tests import tiny

TUTORIAL = Path(__file__).parents[2] / "docs/tutorial.md"


def test_tutorial_commands_follow_one_classifier(hub, scaled_init_vit_path, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    colors = {"barn owl": "red", "robin": "green", "snowy owl": "violet", "wren": "007", "redbreast": "green"}
    colors |= {"owl": "violet", "European robin": "green"}
    directories = {
        "photos": (40, ["barn owl", "robin"]),
        "new-photos": (40, ["snowy owl", "wren"]),
        "batch": (40, ["redbreast"]),
        "unsorted": (2, ["owl", "European robin", "wren"]),
    }
    for seed, (directory, (count, names)) in enumerate(directories.items()):
        tiny.write_class_directories(directory, [colors[name] for name in names], count, seed)
        for name in names:
            Path(directory, colors[name]).rename(Path(directory, name))
    commands = "".join(re.findall(r"```sh\n(.*?)```", TUTORIAL.read_text(), re.DOTALL)).replace("\\\n", "")
    output = {}
    for line in commands.replace("google/vit-base-patch16-224", scaled_init_vit_path).splitlines():
        argv = shlex.split(line, comments=True)[1:]
        with pytest.raises(SystemExit, match="3") if "batch/" in argv else nullcontext():
            main(argv)
        output[argv[0]] = capsys.readouterr().out
    predictions = list(map(json.loads, output["predict"].splitlines()))
    assert [line["label"] for line in predictions] == [Path(line["path"]).parent.name for line in predictions]
    assert len(predictions) == 6 and json.loads(output["evaluate"])["accuracy"] >= 90
    assert "'redbreast' collides with 'robin'" in output["learn"] and Path(output["report"].strip()).is_file()
    assert list(hub.repos["me/birds"].tags) == ["task-0", "task-1", "task-2"]
    assert Path("run/failed-task-2").is_dir() and "European robin" in Path("birds/config.json").read_text()


@pytest.fixture
def task_directory(make_config, color_dataset, tmp_path):
    ContinualLearner(make_config(method="simplecil", num_tasks=1)).train(color_dataset)
    return str(tmp_path / "run/task-0")


def test_predict_continues_after_unreadable_image(task_directory, tmp_path, capsys):
    paths = sorted(Path(tiny.write_class_directories(tmp_path / "images", ["red"], 5), "red").iterdir())
    paths.pop(2).write_text("broken")
    capsys.readouterr()
    with pytest.raises(SystemExit, match="2"):
        main(
            [
                "predict",
                str(tmp_path / "images"),
                "--model_name_or_path",
                task_directory,
                "--per_device_eval_batch_size",
                "3",
            ]
        )
    output = capsys.readouterr()
    expected = ContinualLearner.from_pretrained(task_directory).predict(paths)
    for line, path, prediction in zip(output.out.splitlines(), paths, expected, strict=True):
        assert json.loads(line) == pytest.approx({"path": str(path), **prediction}, abs=1e-5)
    assert "2.png" in output.err and "1 of the images" in output.err


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        ("predict --model_name_or_path {task} {run} nowhere", "holds no image"),
        ("predict --model_name_or_path {run} {images}", "Give a task directory"),
        ("predict --model_name_or_path me/nothing {images}", "does not exist locally, and cannot be downloaded"),
        ("predict --model_name_or_path {task} --revision task-0 {images}", "revision applies to a Hub id"),
        ("evaluate --model_name_or_path {task} --dataset_name {images}", "knows no class of this data"),
        ("learn --model_name_or_path {task} --dataset_name {images}", "Missing --output_dir"),
        ("learn --model_name_or_path {task} --dataset_name {images} --output_dir {task}", "another program"),
        ("learn --model_name_or_path {task} --dataset_name {images} --output_dir {run} --method der", "cannot change"),
        ("learn --model_name_or_path {task} --dataset_name {images} --output_dir {run} --task_column day", "'day'"),
        ("push {run}", "Missing --hub_model_id"),
        ("push {images} --hub_model_id me/x", "Give a task directory"),
        ("push {run} --hub_model_id a/b/c", "Cannot write to a/b/c"),
    ],
)
def test_invalid_input_is_rejected(hub, task_directory, tmp_path, capsys, command, cause):
    paths = {
        "task": task_directory,
        "run": tmp_path / "run",
        "images": tiny.write_class_directories(tmp_path / "images", ["violet"]),
    }
    with pytest.raises(SystemExit, match="2"):
        main(command.format(**paths).split())
    assert cause in capsys.readouterr().err.splitlines()[-1]


def test_export_writes_exemplars_only_on_request(make_config, color_dataset, tmp_path, capsys):
    ContinualLearner(make_config(method="icarl", num_tasks=1, max_steps=1)).train(color_dataset)
    original = tiny.read_files(tmp_path / "run/task-0")
    exemplars = tiny.read_files(tmp_path / "run/exemplars/task-0")

    def export(source, output_name, *flags):
        main(["export", f"--model_name_or_path={tmp_path / source}", f"--output_dir={tmp_path / output_name}", *flags])
        return tiny.read_files(tmp_path / output_name)

    assert exemplars and export("run/task-0", "with", "--include_exemplars") == original | exemplars
    assert export("with", "without") == original
    with pytest.raises(SystemExit):
        export("without", "incomplete", "--include_exemplars")
    assert "has no exemplars" in capsys.readouterr().err and not (tmp_path / "incomplete").exists()
