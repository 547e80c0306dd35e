"""Kill `hf-cflat train` with SIGKILL at random times, resume it, and compare the result with an uninterrupted run's.

Flags other than those below go to `train`. A third of the kills wait for a checkpoint's save, and a third for a task's.
"""

import argparse
import gc
import json
import multiprocessing
import random
import shutil
import signal
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import redirect_stdout
from multiprocessing.process import BaseProcess
from pathlib import Path

from hf_cflat import cli

# The staging directory that exists during each kind of save.
_STAGING_PATTERNS = {"in a checkpoint's save": "training/*/.checkpoint.partial", "in a task's save": ".task-*.partial"}
_TASK_FILE_PATTERNS = ("task-*/*", "exemplars/task-*/*")
_COMPARED_RESULTS = ("accuracy_matrix", "class_accuracies", "passes_per_step")


def main() -> None:
    """Print a line for each kill, and exit with an error at the first resumed run that differs."""
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--kills", type=int, default=50, help="The number of kills, over all methods.")
    parser.add_argument("--methods", nargs="+", default=["icarl", "der", "ease", "slca", "l2p"])
    options, train_flags = parser.parse_known_args()
    # Each run is forked from a process that has done the slow imports and nothing else.
    multiprocessing.set_forkserver_preload(["hf_cflat.cli.train", "transformers.models.vit.modeling_vit", "peft"])
    random.seed(0)
    phases = [None, *_STAGING_PATTERNS]
    phase_counts: Counter[str] = Counter()
    for method_index, method in enumerate(options.methods):
        kill_count = len(range(method_index, options.kills, len(options.methods)))
        target_phases = [phases[(method_index + index) % len(phases)] for index in range(kill_count)]
        with tempfile.TemporaryDirectory() as root:
            phase_counts.update(_check_method(method, train_flags, target_phases, Path(root)))
    print(", ".join(f"{count} {phase}" for phase, count in phase_counts.items()))


def _check_method(method: str, train_flags: list[str], target_phases: list[str | None], root: Path) -> Iterator[str]:
    """Kill and resume a run for each target phase, and yield the phase in which each kill came."""
    flags = [*train_flags, "--method", method]
    process = _start_run(flags, root / "uninterrupted")
    start_time = time.perf_counter()
    expected = _wait_for_outputs(process, root / "uninterrupted")
    duration = time.perf_counter() - start_time
    directory = root / "killed"
    for target_phase in target_phases:
        delay = random.uniform(0, duration)
        while not _kill_run(flags, directory, delay, target_phase):
            delay /= 2
            if delay < 0.005:  # A method may write no checkpoint.
                target_phase = None
        phase = next(
            (name for name, pattern in _STAGING_PATTERNS.items() if _has_match(directory, pattern)), "between saves"
        )
        description = f"{method}, killed {phase} with {len(list(directory.glob('task-*')))} tasks done"
        modification_times = {path: path.stat().st_mtime_ns for path in directory.glob("task-*/*")}
        actual = _wait_for_outputs(_start_run(flags, directory), directory)
        if any(path.stat().st_mtime_ns != modification_time for path, modification_time in modification_times.items()):
            sys.exit(f"{description}: a finished task was trained again")
        differing_names = [name for name in expected.keys() | actual.keys() if expected.get(name) != actual.get(name)]
        if differing_names:
            sys.exit(f"{description}: differs in {', '.join(differing_names)}")
        print(f"{description}: bit-equal", flush=True)
        yield phase


def _kill_run(flags: list[str], directory: Path, delay: float, target_phase: str | None) -> bool:
    """Start a new run and kill it after `delay` seconds. Return False if it finished first."""
    shutil.rmtree(directory, ignore_errors=True)
    process = _start_run(flags, directory)
    process.join(delay)
    if target_phase:
        _wait_for_match(directory, _STAGING_PATTERNS[target_phase], process)
        time.sleep(random.uniform(0, 0.005))
    process.kill()
    process.join()
    return process.exitcode == -signal.SIGKILL


def _start_run(flags: list[str], directory: Path) -> BaseProcess:
    """Return the run's process, once it has written run.json."""
    context = multiprocessing.get_context("forkserver")
    process = context.Process(target=_train, args=[[*flags, "--output_dir", str(directory)]])
    process.start()
    _wait_for_match(directory, "run.json", process)
    return process


def _train(flags: list[str]) -> None:
    gc.freeze()  # The command does this after its imports, which the fork server has already done.
    with redirect_stdout(None):
        cli.main(["train", *flags, "--disable_tqdm"])


def _wait_for_outputs(process: BaseProcess, directory: Path) -> dict[str, object]:
    """Wait for a run to end, and return its saved files and metrics by name, without the timings."""
    process.join()
    if process.exitcode:
        sys.exit(f"The run in {directory} failed.")
    paths = [path for pattern in _TASK_FILE_PATTERNS for path in directory.glob(pattern) if path.name != "learner.json"]
    results = json.loads((directory / "results.json").read_bytes())
    files = {str(path.relative_to(directory)): path.read_bytes() for path in paths}
    return files | {key: results[key] for key in _COMPARED_RESULTS}


def _wait_for_match(directory: Path, pattern: str, process: BaseProcess) -> None:
    while process.is_alive() and not _has_match(directory, pattern):
        time.sleep(0.0005)


def _has_match(directory: Path, pattern: str) -> bool:
    try:
        return any(directory.glob(pattern))
    except FileNotFoundError:  # The run has just removed a directory.
        return False


if __name__ == "__main__":
    main()
