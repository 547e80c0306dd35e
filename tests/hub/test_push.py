"""Pushes from runs and commands, through the upload process to tests/hub_server.py."""

import io
import json
import os
import shutil
import signal
import subprocess
import sys
import threading
from pathlib import Path

import pytest
from huggingface_hub import ModelCard
from PIL import Image
from transformers import pipeline

from hf_cflat import ContinualLearner, InputError, Interrupted, SaveError
from hf_cflat.cli import main
from hf_cflat.continual.saved_task import SavedTask
from hf_cflat.continual.uploads import prepare_upload
from hf_cflat.hub import HubRepo, UploadQueue
from tests import tiny
from tests.hub.samples import EXEMPLARS_NAME, make_upload
from tests.hub_server import ERROR_MESSAGES, TOKEN

COMMON_FILES = {
    *("config.json", "model.safetensors", "preprocessor_config.json", "learner.json", "cflat_state.safetensors"),
    *("README.md", "accuracy.png"),
}
STORED_DIRECTORY = Path(__file__).parents[1] / "stored"


@pytest.fixture
def make_push_config(make_config):
    return lambda **changes: make_config(**{"push_to_hub": True, "hub_model_id": "me/birds"} | changes)


@pytest.fixture
def upload_processes(monkeypatch):
    """Every upload process that the test starts."""
    processes = []

    def start_process(queue, start=UploadQueue._start_process):
        processes.append(start(queue))
        return processes[-1]

    monkeypatch.setattr(UploadQueue, "_start_process", start_process)
    return processes


def test_train_learn_and_predict_through_the_hub(hub, scaled_init_vit_path, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    tiny.write_class_directories("images", ["red", "green"], 40)
    tiny.write_class_directories("new-images", ["deep blue", "a|b"], 40)
    tiny.write_class_directories("queries", ["red", "deep blue"], 1, seed=1)
    hub_flags = "--push_to_hub --hub_model_id me/birds"
    main(
        f"train --model_name_or_path {scaled_init_vit_path} --dataset_name images/ --output_dir run {hub_flags}".split()
    )
    shutil.rmtree("images"), shutil.rmtree("run")
    main(["learn", "--model_name_or_path", "me/birds", "--dataset_name", "new-images/", "--output_dir", "run2"])
    capsys.readouterr()
    main(["predict", "--model_name_or_path", "run2/task-1", "queries/"])
    lines = [json.loads(line) for line in capsys.readouterr().out.splitlines()]
    assert [(line["path"], line["label"]) for line in lines] == [
        ("queries/deep blue/0.png", "deep blue"),
        ("queries/red/0.png", "red"),
    ]

    repo = hub.repos["me/birds"]
    assert repo.private and list(repo.tags) == ["task-0"]
    main(["push", "run2"])
    assert list(repo.tags.values()) == list(repo.commits)[1:] and list(repo.tags) == ["task-0", "task-1"]
    expected_files = COMMON_FILES | set(SavedTask.read(Path("run2/task-1")).method.files)
    assert set(repo.get_files("task-1")) == set(repo.get_files("task-0")) == expected_files
    first_task = pipeline("image-classification", "me/birds", revision="task-0")
    assert {prediction["label"] for prediction in first_task(lines[0]["path"])} == {"red", "green"}
    hub.downloads.clear()
    main(["predict", "--model_name_or_path", "me/birds", "queries/"])
    assert json.loads(capsys.readouterr().out.splitlines()[-1]) == pytest.approx(lines[1])
    assert "cflat_state.safetensors" not in hub.downloads


@pytest.mark.parametrize("family", ["vit", "timm_vit"])
def test_upload_has_only_listed_files_and_no_local_data(hub, make_config, color_dataset_directory, tmp_path, family):
    results = ContinualLearner(make_config(family, dataset_name=color_dataset_directory, num_tasks=1)).train()
    (tmp_path / "run/task-0/training_args.bin").write_text(TOKEN)
    HubRepo("birds").create().push(prepare_upload(SavedTask.read(tmp_path / "run/task-0")))
    files = hub.repos["me/birds"].get_files()
    assert set(files) == COMMON_FILES | {"class_means.safetensors"}
    exemplar_bytes = (tmp_path / "run/exemplars/task-0" / EXEMPLARS_NAME).read_bytes()[-200:]
    secrets = [TOKEN.encode(), tmp_path.parent.name.encode(), exemplar_bytes]
    assert not [name for name, content in files.items() for secret in secrets if secret in content]
    metrics = {
        result.metric_type: result.metric_value for result in ModelCard(files["README.md"].decode()).data.eval_results
    }
    assert metrics["balanced_accuracy"] == round(results["last_balanced_accuracy"], 2)
    assert Image.open(io.BytesIO(files["accuracy.png"])).format == "PNG"


def test_repository_with_exemplars_keeps_learning_without_the_flag(hub, make_config, color_dataset, tmp_path):
    def learn_from_hub(label):
        settings = {"output_dir": str(tmp_path / f"run{label}"), "use_cpu": True, "push_to_hub": label == 2}
        ContinualLearner.from_pretrained("me/birds", **settings).learn(tiny.filter_by_labels(color_dataset, [label]))

    learner = ContinualLearner(make_config(num_tasks=1))
    learner.train(tiny.filter_by_labels(color_dataset, [0, 1]))
    HubRepo("me/birds").create().push(prepare_upload(SavedTask.read(tmp_path / "run/task-0")))
    with pytest.raises(InputError, match="hub_include_exemplars"):
        learn_from_hub(2)
    learner.push_to_hub("me/birds", include_exemplars=True)
    learn_from_hub(2)
    expected = (tmp_path / "run2/exemplars/task-1" / EXEMPLARS_NAME).read_bytes()
    assert hub.repos["me/birds"].get_files("task-1")[EXEMPLARS_NAME] == expected
    learn_from_hub(3)
    assert (tmp_path / "run3/task-2").is_dir()


def test_failed_learn_push_is_completed_by_a_rerun_without_training(hub, make_config, color_dataset, tmp_path):
    def learn_from_hub(callbacks):
        learner = ContinualLearner.from_pretrained("me/birds", output_dir=str(tmp_path / "next"), use_cpu=True)
        learner.callbacks = callbacks
        learner.learn(tiny.filter_by_labels(color_dataset, [2, 3]), num_tasks=2, push_to_hub=True)

    ContinualLearner(make_config(method="ease", num_tasks=1)).train(tiny.filter_by_labels(color_dataset, [0, 1]))
    HubRepo("me/birds").create().push(prepare_upload(SavedTask.read(tmp_path / "run/task-0")))
    hub.failures = {"create_tag": 403}
    command = f"hf-cflat push {tmp_path / 'next'} --hub_model_id me/birds`"
    with pytest.raises(SaveError, match=f"saved on disk.*task-1.*403.*{ERROR_MESSAGES[403]}.*{command}"):
        learn_from_hub([])
    hub.failures = {}
    learn_from_hub([tiny.InterruptCallback(0)])
    repo = hub.repos["me/birds"]
    assert repo.tags == dict(zip(["task-0", "task-1", "task-2"], list(repo.commits)[1:], strict=True))
    assert repo.get_files()["model.safetensors"] == (tmp_path / "next/task-2/model.safetensors").read_bytes()

    # EASE's model is not a native one of transformers.
    image = next(value for value in color_dataset["test"][0].values() if isinstance(value, Image.Image))
    expected = ContinualLearner.from_pretrained(tmp_path / "next/task-2", use_cpu=True).predict(image)[0]
    expected = {key: expected[key] for key in ("label", "score")}
    assert pipeline("image-classification", "me/birds")(image)[0] == pytest.approx(expected, abs=1e-5)
    assert len(pipeline("image-classification", "me/birds", revision="task-0")(image)) == 2


def test_stalled_upload_blocks_neither_training_nor_sigterm(
    hub, make_push_config, color_dataset, tmp_path, upload_processes
):
    is_finished = threading.Event()

    def send_sigterm_after_training():
        while not is_finished.wait(0.05):
            if hub.has_stalled.is_set() and (tmp_path / "run/task-1").is_dir():
                os.kill(os.getpid(), signal.SIGTERM)
                return

    hub.stalled_routes = {"upload_blob"}
    threading.Thread(target=send_sigterm_after_training, daemon=True).start()
    try:
        with pytest.raises(Interrupted):
            ContinualLearner(make_push_config(num_tasks=2)).train(color_dataset)
    finally:
        is_finished.set()
    (process,) = upload_processes
    assert process.returncode == -signal.SIGKILL and not hub.repos["me/birds"].tags


def test_stalled_upload_times_out_and_the_next_submit_retries_it(hub, tmp_path, monkeypatch, upload_processes):
    queue = UploadQueue(HubRepo("me/birds").create())
    hub.stalled_routes = {"get_info"}
    with monkeypatch.context() as patch:
        patch.setattr("hf_cflat.hub.upload_queue.BASE_TIMEOUT_SECONDS", 1)
        queue.submit(make_upload(tmp_path, 1))
        assert queue.wait(30) and "task-0 to me/birds: the upload timed out after 1 seconds" in str(queue.error)
    hub.stalled_routes = set()
    queue.submit(make_upload(tmp_path, 2))
    assert queue.wait(60) and queue.error is None and list(hub.repos["me/birds"].tags) == ["task-0", "task-1"]

    # The parent's end of the pipe also closes if the parent is killed.
    upload_processes[1].stdin.close()
    assert upload_processes[1].wait(30) == 1
    queue.close()


@pytest.mark.parametrize("route", ["create_repo", "get_upload_modes"])
def test_write_access_is_checked_before_the_output_directory_exists(
    hub, make_push_config, color_dataset, tmp_path, route
):
    hub.failures = {route: 403}
    with pytest.raises(InputError, match=r"Cannot write to me/birds.*403"):
        ContinualLearner(make_push_config()).train(color_dataset)
    assert not (tmp_path / "run").exists()


def test_invalid_run_creates_no_repository(hub, make_push_config, color_dataset):
    with pytest.raises(InputError, match="num_tasks"):
        ContinualLearner(make_push_config(num_tasks=100)).train(color_dataset)
    assert not hub.repos


def test_run_is_rejected_before_training_if_the_repository_diverges(hub, make_push_config, color_dataset, tmp_path):
    HubRepo("me/birds").create()
    hub.repos["me/birds"].add_commit(make_upload(tmp_path).files)
    with pytest.raises(InputError, match="did not start from"):
        ContinualLearner(make_push_config()).train(color_dataset)
    assert not (tmp_path / "run").exists()


def test_enabling_push_in_learn_uploads_the_earlier_tasks(hub, make_config, color_dataset):
    learner = ContinualLearner(make_config(num_tasks=1))
    learner.train(tiny.filter_by_labels(color_dataset, [0, 1]))
    learner.learn(
        tiny.filter_by_labels(color_dataset, [2]), push_to_hub=True, hub_model_id="birds", hub_private_repo=False
    )
    assert list(hub.repos["me/birds"].tags) == ["task-0", "task-1"] and not hub.repos["me/birds"].private


def test_corrupt_or_linked_file_is_not_uploaded(hub, make_config, color_dataset, tmp_path, capsys):
    ContinualLearner(make_config(num_tasks=1)).train(color_dataset)
    weights_path = tmp_path / "run/task-0/model.safetensors"
    weights_path.write_bytes(weights_path.read_bytes()[:-4] + b"1234")
    with pytest.raises(InputError, match="is corrupt"):
        prepare_upload(SavedTask.read(weights_path.parent))
    weights_path.unlink()
    weights_path.symlink_to(tmp_path / "run/run.json")
    with pytest.raises(SystemExit, match="2"):
        main(["push", str(tmp_path / "run"), "--hub_model_id", "me/birds"])
    assert "symbolic link" in capsys.readouterr().err and not hub.repos["me/birds"].get_files()


@pytest.mark.parametrize("name", ["format-1/icarl", "format-1-runs/simplecil"])
def test_format_1_task_is_uploaded_without_its_local_path(hub, tmp_path, name):
    directory = shutil.copytree(STORED_DIRECTORY / name, tmp_path / "task")
    manifest = json.loads((directory / "learner.json").read_bytes())
    manifest["settings"]["model_name_or_path"] = "/home/someone/vit"
    (directory / "learner.json").write_text(json.dumps(manifest))
    HubRepo("me/old").create().push(prepare_upload(SavedTask.read(directory)))
    files = hub.repos["me/old"].get_files("task-1")
    assert EXEMPLARS_NAME not in files and not any(b"someone" in content for content in files.values())
    assert len(ContinualLearner.from_pretrained("me/old").history) == 2


def test_exemplars_with_metadata_are_uploaded_only_after_an_export(hub, tmp_path):
    source, repo = STORED_DIRECTORY / "format-2/icarl", HubRepo("me/old", include_exemplars=True).create()
    with pytest.raises(InputError, match="hf-cflat export --include_exemplars"):
        repo.push(prepare_upload(SavedTask.read(source)))
    assert not hub.blobs
    main(["export", "--model_name_or_path", str(source), "--output_dir", str(tmp_path), "--include_exemplars"])
    repo.push(prepare_upload(SavedTask.read(tmp_path)))
    assert hub.repos["me/old"].get_files()[EXEMPLARS_NAME] == (tmp_path / EXEMPLARS_NAME).read_bytes()


def test_hub_and_formats_import_neither_matplotlib_nor_torch():
    code = "import sys, hf_cflat.hub, hf_cflat.formats.diagnostics; print({'matplotlib', 'torch'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"
