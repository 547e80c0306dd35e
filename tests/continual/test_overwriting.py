import re
import shutil
from pathlib import Path

import pytest
from filelock import FileLock

from hf_cflat import ContinualConfig, ContinualLearner, InputError
from tests import tiny

OVERWRITE = {"overwrite_output_dir": True, "method": "simplecil", "memory_size": None, "num_tasks": 1}


@pytest.fixture(scope="module")
def interrupted_run(checkpoints, color_dataset, tmp_path_factory):
    """Two tasks with exemplars, and a checkpoint of the third."""
    directory = tmp_path_factory.mktemp("interrupted")
    settings = tiny.SHORT_RUN_SETTINGS | {"max_steps": 2, "save_steps": 1, "rule": "none"}
    args = ContinualConfig(str(directory), model_name_or_path=checkpoints["vit"], **settings)
    with pytest.raises(KeyboardInterrupt):
        ContinualLearner(args, [tiny.InterruptCallback(5)]).train(color_dataset)
    assert (directory / "training/task-2/checkpoint-1").is_dir() and (directory / "exemplars/task-1").is_dir()
    return directory


@pytest.fixture
def run(interrupted_run, tmp_path):
    return shutil.copytree(interrupted_run, tmp_path / "run")


def list_files(directory):
    return {path.relative_to(directory).as_posix() for path in directory.rglob("*") if path.is_file()} - {".lock"}


def write_files(directory, names):
    for name in names:
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_text("{}")


def test_the_run_is_replaced_and_other_files_stay(run, make_config, tmp_path):
    user_files = {"notes.txt", "task-list.json", "exemplars/best.png", "training/task-0/log.txt", "diagnostics/a.json"}
    write_files(run, [*user_files, "diagnostics/flatness-1.json", "label_issues/task-1.json"])
    data = tiny.write_class_directories(run / "data", ["red", "green"], 5)
    user_files |= {f"data/{name}" for name in list_files(Path(data))}
    learner = ContinualLearner(make_config(**OVERWRITE))
    learner.train(data)
    ContinualLearner(make_config(output_name="fresh", **OVERWRITE)).train(data)
    assert list_files(run) == list_files(tmp_path / "fresh") | user_files
    assert (run / "task-0/model.safetensors").read_bytes() == (tmp_path / "fresh/task-0/model.safetensors").read_bytes()

    learner.learn(tiny.write_class_directories(tmp_path / "new", ["violet"], 5))
    with pytest.raises(InputError, match="holds another run"):  # The learner has not kept the setting.
        learner.learn(tiny.write_class_directories(tmp_path / "newer", ["007"], 5), output_dir=str(tmp_path / "fresh"))


def test_learn_resumes_after_an_interrupted_overwrite(run, tmp_path):
    learner = ContinualLearner.from_pretrained(run / "task-0", use_cpu=True, disable_tqdm=True)
    data = tiny.write_class_directories(tmp_path / "new", ["violet", "007"], 5)
    learner.callbacks = [tiny.InterruptCallback(1)]
    with pytest.raises(KeyboardInterrupt):
        learner.learn(data, max_steps=2, save_steps=1, overwrite_output_dir=True, output_dir=str(run))
    learner.callbacks = [recorder := tiny.StartStepRecorder()]
    learner.learn(data)
    assert recorder.steps == [1]


def test_learn_replaces_only_the_tasks_after_its_start(run, tmp_path):
    first_task = tiny.read_files(run / "task-0")
    learner = ContinualLearner.from_pretrained(run / "task-0", use_cpu=True, disable_tqdm=True)
    data = tiny.write_class_directories(tmp_path / "new", ["violet"], 5)
    results = learner.learn(data, output_dir=str(run), overwrite_output_dir=True)
    assert (
        len(results["tasks"]) == 2
        and ContinualLearner.from_pretrained(run / "task-1").model.class_names[-1] == "violet"
    )
    assert tiny.read_files(run / "task-0") == first_task and not list(run.glob("training/*/checkpoint-*"))
    with pytest.raises(InputError, match="already learned this data"):
        learner.learn(data, overwrite_output_dir=True)


@pytest.mark.parametrize(
    ("user_file", "settings", "message"),
    [
        (None, {"num_tasks": 7}, "needs 7 classes"),
        (None, {"model_name_or_path": "run/task-1"}, "run/task-1, which this run reads"),
        ("task-1/notes.txt", {}, "notes.txt, which no run wrote"),
        ("exemplars/task-0/notes.txt", {}, "notes.txt, which no run wrote"),
        ("task-9/config.json", {}, "task-9, which no run wrote"),
        ("run.json", {}, "from another program"),
        (".lock", {}, "Another run is using"),
    ],
)
def test_a_rejected_call_deletes_nothing(run, make_config, color_dataset, monkeypatch, user_file, settings, message):
    monkeypatch.chdir(run.parent)
    write_files(run, [user_file] if user_file else [])
    expected = {name: (run / name).read_bytes() for name in list_files(run)}
    with (
        FileLock(run / ".lock" if user_file == ".lock" else "unused.lock"),
        pytest.raises(InputError, match=re.escape(message)),
    ):
        ContinualLearner(make_config(**OVERWRITE | settings)).train(color_dataset)
    assert {name: (run / name).read_bytes() for name in list_files(run)} == expected
