"""The commands as a user runs them, start-up included."""

import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import torch

from hf_cflat import ContinualLearner
from scripts.benchmark.timing import get_time, measure_seconds
from scripts.benchmark.workload import Row, Workload

HEADER = ["Workload", "Command", "Value"]


def measure_commands(workload: Workload, image_directory: Path) -> Iterator[Row]:
    """Yield a row for each command.

    Args:
        workload: The settings of `train`.
        image_directory: Class directories of large images, for `learn` and `predict`.
    """
    duration, import_log = _run_python("-X", "importtime", "-m", "hf_cflat", "--help")
    imports_torch = any(line.rpartition("|")[2].strip() == "torch" for line in import_log.splitlines())
    yield [workload.name, "--help", f"{duration}, {'imports' if imports_torch else 'no'} torch"]

    settings = workload.settings
    flags = [f"--{name}={value}" for name, value in settings.items() if value is not None]
    with tempfile.TemporaryDirectory() as directory:
        run_directory = Path(directory, "run")
        task_flag = f"--model_name_or_path={run_directory / 'task-0'}"
        for command, argv in {
            "train": [*flags, "--output_dir", run_directory],
            "evaluate": [task_flag, "--dataset_name", settings["dataset_name"], "--max_eval_samples_per_class", 50],
            "learn": [task_flag, "--dataset_name", image_directory, "--output_dir", run_directory],
            "predict": [task_flag, image_directory],
        }.items():
            yield [workload.name, command, _run_python("-m", "hf_cflat", command, *argv)[0]]
        if torch.accelerator.device_count() != 1:
            launcher = ("-m", "torch.distributed.run", "--standalone", "--nproc_per_node", 2, "-m", "hf_cflat")
            flags.append(f"--per_device_train_batch_size={settings['per_device_train_batch_size'] // 2}")
            duration, _ = _run_python(*launcher, "train", *flags, "--output_dir", Path(directory, "two-ranks"))
            yield [workload.name, "train on two ranks", duration]
        yield from _measure_learner(workload, run_directory / "task-0")


def _measure_learner(workload: Workload, task_directory: Path) -> Iterator[Row]:
    start_time = get_time()
    learner = ContinualLearner.from_pretrained(task_directory)
    load_seconds = get_time() - start_time
    save_seconds = measure_seconds(lambda: learner.save_pretrained(task_directory.parent / "copy"))
    yield [workload.name, "from_pretrained, save_pretrained", f"{load_seconds:.2f} s, {save_seconds:.2f} s"]


def _run_python(*argv: object) -> tuple[str, str]:
    """Return the process's formatted duration and its stderr."""
    start_time = time.perf_counter()
    process = subprocess.run([sys.executable, *map(str, argv)], capture_output=True, text=True)
    if process.returncode:
        raise RuntimeError(f"{' '.join(process.args)} exited with status {process.returncode}:\n{process.stderr}")
    return f"{time.perf_counter() - start_time:.1f} s", process.stderr
