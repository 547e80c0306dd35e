"""Signals during training, corrupt files and full disks."""

import os
import resource
import signal
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

import pytest
from transformers import TrainerCallback

from hf_cflat import ContinualLearner, InputError, Interrupted, SaveError
from hf_cflat.methods.icarl import ICaRL
from tests import tiny

ROOT = Path(__file__).parents[2]


@pytest.fixture(scope="module")
def reference_run():
    """The uninterrupted run, which the first test that needs it fills in."""
    return {}


@pytest.fixture
def assert_resumes_bit_equal(make_config, color_dataset, tmp_path, reference_run):
    """Returns a function that finishes the run, which must resume at a given step. A task has 6 steps."""
    if not reference_run:
        results = ContinualLearner(make_config(output_name="reference")).train(color_dataset)
        assert results["passes_per_step"] > 1
        reference_run.update(directory=tmp_path / "reference", results=results)

    def assert_resumes_bit_equal(expected_step):
        recorder = tiny.StartStepRecorder()
        results = ContinualLearner(make_config(), [recorder]).train(color_dataset)
        assert recorder.steps[0] == expected_step
        assert results["class_accuracies"] == reference_run["results"]["class_accuracies"]
        tiny.assert_same_tasks(tmp_path / "run/task-2", reference_run["directory"] / "task-2")
        assert not (tmp_path / "run/training").exists()

    return assert_resumes_bit_equal


def list_checkpoints(run_directory):
    return sorted(str(path.relative_to(run_directory / "training")) for path in run_directory.glob("training/*/*"))


@pytest.mark.parametrize(
    ("signal_number", "task_index", "step"),
    [pytest.param(signal.SIGTERM, 1, 2, marks=pytest.mark.oldest), (signal.SIGINT, 0, 3), (signal.SIGTERM, 0, 6)],
)
def test_signal_saves_at_the_end_of_its_step(
    make_config, color_dataset, tmp_path, assert_resumes_bit_equal, signal_number, task_index, step
):
    callback = tiny.SignalCallback(signal_number, 6 * task_index + step)
    with pytest.raises(Interrupted) as interruption:
        ContinualLearner(make_config(), [callback]).train(color_dataset)
    assert interruption.value.signal_number == signal_number
    assert list_checkpoints(tmp_path / "run") == [f"task-{task_index}/checkpoint-{step}"]
    assert signal.getsignal(signal.SIGTERM) == signal.SIG_DFL
    assert_resumes_bit_equal(step)


@pytest.mark.parametrize("save_strategy", ["no", "steps"])
def test_crash_after_the_last_step_loses_no_training(
    make_config, color_dataset, tmp_path, monkeypatch, assert_resumes_bit_equal, save_strategy
):
    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        patch.setattr(ICaRL, "end_task", lambda *args: sys.exit())
        ContinualLearner(make_config(save_strategy=save_strategy)).train(color_dataset)
    assert list_checkpoints(tmp_path / "run") == ["task-0/checkpoint-6"]
    assert not (tmp_path / "run/training/task-0/checkpoint-6/optimizer.pt").exists()
    assert_resumes_bit_equal(6)


def test_second_sigint_stops_without_saving(make_config, color_dataset, tmp_path, monkeypatch):
    monkeypatch.setattr("hf_cflat.trainer.signals.SIGINT_DEBOUNCE_SECONDS", 0)
    callbacks = [tiny.SignalCallback(signal.SIGINT, 2), tiny.SignalCallback(signal.SIGINT, 2)]
    with pytest.raises(KeyboardInterrupt) as interruption:
        ContinualLearner(make_config(), callbacks).train(color_dataset)
    assert interruption.type is KeyboardInterrupt
    assert list_checkpoints(tmp_path / "run") == []


def test_signal_to_the_process_group_saves_and_exits_with_143(checkpoints, color_dataset_directory, tmp_path):
    """As Slurm sends it: the loader's workers receive it too."""
    command = [sys.executable, "-m", "hf_cflat", "train", "--model_name_or_path", checkpoints["vit"], "--use_cpu"]
    command += ["--dataset_name", color_dataset_directory, "--output_dir", tmp_path, "--num_train_epochs", "9999"]
    command += ["--dataloader_num_workers", "1", "--save_steps", "2", "--per_device_train_batch_size", "2"]
    command += ["--method", "icarl"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, start_new_session=True, cwd=ROOT) as process:
        while not any(tmp_path.glob("training/*/checkpoint-*")) and process.poll() is None:
            time.sleep(0.01)
        os.killpg(process.pid, signal.SIGTERM)
        stderr = process.communicate(timeout=60)[1]
    assert process.returncode == 143 and "by SIGTERM" in stderr and "Traceback" not in stderr


def test_save_minutes_triggers_checkpoints_and_two_are_kept(make_config, color_dataset, tmp_path):
    with pytest.raises(KeyboardInterrupt):
        ContinualLearner(make_config(save_minutes=1e-9), [tiny.InterruptCallback(5)]).train(color_dataset)
    assert list_checkpoints(tmp_path / "run") == ["task-0/checkpoint-4", "task-0/checkpoint-5"]


def test_resumed_run_saves_at_its_new_interval(make_config, color_dataset, tmp_path):
    for save_steps in (2, 3):
        with pytest.raises(KeyboardInterrupt):
            ContinualLearner(make_config(save_steps=save_steps), [tiny.InterruptCallback(3)]).train(color_dataset)
    assert list_checkpoints(tmp_path / "run") == ["task-0/checkpoint-2", "task-0/checkpoint-3"]


def truncate_file(path):
    os.truncate(path, path.stat().st_size // 2)


def zero_last_bytes(path):
    path.write_bytes(path.read_bytes()[:-64] + bytes(64))


@pytest.mark.parametrize(
    ("name", "corrupt_file"),
    [
        ("model.safetensors", zero_last_bytes),
        ("optimizer.pt", truncate_file),
        ("cflat_manifest.json", truncate_file),
        ("rng_state.pth", Path.unlink),
        ("trainer_state.json", Path.unlink),
    ],
)
def test_resume_skips_corrupt_checkpoint(
    make_config, color_dataset, tmp_path, assert_resumes_bit_equal, caplog, name, corrupt_file
):
    with pytest.raises(KeyboardInterrupt):
        ContinualLearner(make_config(save_steps=2), [tiny.InterruptCallback(5)]).train(color_dataset)
    corrupt_file(tmp_path / "run/training/task-0/checkpoint-4" / name)
    assert_resumes_bit_equal(2)
    (warning,) = [message for message in caplog.messages if message.startswith("Skipping")]
    assert "checkpoint-4" in warning and name in warning


@pytest.mark.parametrize("name", ["model.safetensors", "learner.json", "exemplars.safetensors", "config.json"])
def test_corrupt_task_is_reported_and_left_unchanged(make_config, color_dataset, tmp_path, name):
    with pytest.raises(KeyboardInterrupt):
        ContinualLearner(make_config(), [tiny.InterruptCallback(7)]).train(color_dataset)
    (path,) = (tmp_path / "run").rglob(f"task-0/{name}")
    os.truncate(path, 100)
    files_before = tiny.read_files(tmp_path / "run")
    with pytest.raises(InputError, match=r"task-0.*Restore"):
        ContinualLearner(make_config()).train(color_dataset)
    assert tiny.read_files(tmp_path / "run") == files_before


@contextmanager
def limit_file_size(event, event_count, max_bytes):
    """Yield a callback after whose `event_count`-th `event` the system rejects writes past `max_bytes` of a file."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    events = []

    def record_event(*args, **kwargs):
        events.append(event)
        if len(events) == event_count:
            resource.setrlimit(resource.RLIMIT_FSIZE, (max_bytes, limits[1]))

    callback = TrainerCallback()
    setattr(callback, event, record_event)
    try:
        yield callback
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


@pytest.mark.parametrize(
    ("event", "event_count", "max_bytes", "failed_name", "kept_steps"),
    [
        ("on_step_end", 4, 20_000, "checkpoint-4", [2]),
        ("on_step_end", 4, 68_000, "checkpoint-4", [2]),
        ("on_train_end", 1, 20_000, "task-0", [4, 6]),
    ],
)
def test_full_disk_raises_and_keeps_earlier_checkpoints(
    make_config,
    color_dataset,
    tmp_path,
    assert_resumes_bit_equal,
    capsys,
    event,
    event_count,
    max_bytes,
    failed_name,
    kept_steps,
):
    with (
        pytest.raises(SaveError, match=f"Cannot save .*{failed_name}"),
        limit_file_size(event, event_count, max_bytes) as callback,
    ):
        ContinualLearner(make_config(save_steps=2), [callback]).train(color_dataset)
    assert list_checkpoints(tmp_path / "run") == [f"task-0/checkpoint-{step}" for step in kept_steps]
    assert not any((tmp_path / "run").glob("*task-*"))
    assert_resumes_bit_equal(kept_steps[-1])


def test_runs_killed_at_random_moments_end_bit_equal(checkpoints, color_dataset_directory):
    command = [sys.executable, ROOT / "scripts/kill_runs.py", "--kills", "4", "--methods", "icarl", "ease", "slca"]
    command += ["--model_name_or_path", checkpoints["vit"], "--dataset_name", color_dataset_directory, "--use_cpu"]
    command += ["--num_tasks", "2", "--num_train_epochs", "2", "--per_device_train_batch_size", "12"]
    command += ["--save_steps", "2"]
    process = subprocess.run(command, capture_output=True, text=True, timeout=200)
    assert process.returncode == 0 and process.stdout.count("bit-equal") == 4, process.stdout + process.stderr
