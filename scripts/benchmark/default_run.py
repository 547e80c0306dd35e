"""Where the time of a complete `hf-cflat train` goes. As a program, it runs that command and reports its phases."""

import json
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Iterator
from functools import wraps
from typing import TYPE_CHECKING, Any

from hf_cflat import cli
from hf_cflat.cli.process import import_and_freeze_gc

if TYPE_CHECKING:
    from scripts.benchmark.workload import Row, Workload

_PHASES = ("Planning", "Training steps", "Feature passes", "Saves")
HEADER = ["Workload", "Seconds", "Imports and exit", *_PHASES, "× steps and passes"]


def measure_default_run(workload: "Workload") -> Iterator["Row"]:
    """Yield the row of one run. Its training steps include compiling and capturing.

    Args:
        workload: The flags of `train`.
    """
    flags = [f"--{name}={value}" for name, value in workload.settings.items() if value is not None]
    with tempfile.TemporaryDirectory() as directory:
        start_time = time.perf_counter()
        command = [sys.executable, "-m", __name__, *flags, "--output_dir", directory, "--disable_tqdm"]
        output = subprocess.run(command, stdout=subprocess.PIPE, check=True, timeout=workload.timeout).stdout
        total_seconds = time.perf_counter() - start_time
    seconds = json.loads(output.splitlines()[-1])
    phase_seconds = [total_seconds - seconds["Command"], *(seconds[phase] for phase in _PHASES)]
    yield [
        workload.name,
        f"{total_seconds:.1f}",
        *(f"{duration / total_seconds:.0%}" for duration in phase_seconds),
        f"{total_seconds / (seconds['Training steps'] + seconds['Feature passes']):.2f}",
    ]


def _run_command(flags: list[str]) -> None:
    import_and_freeze_gc("hf_cflat.cli.train")
    from hf_cflat.continual import inference, learner, runner, task_trainer

    seconds: Counter[str] = Counter()

    def measure(phase: str, function: Callable) -> Callable:
        @wraps(function)
        def run_timed(*args: Any, **kwargs: Any) -> Any:
            start_time = time.perf_counter()
            result = function(*args, **kwargs)
            seconds[phase] += result.seconds if phase == "Training steps" else time.perf_counter() - start_time  # type: ignore[assignment]
            return result

        return run_timed

    for phase, owner, name in [
        ("Planning", learner, "plan_run"),
        ("Training steps", task_trainer.TaskTrainer, "learn"),
        ("Feature passes", inference.Inference, "run"),
        ("Saves", task_trainer.TaskTrainer, "_save_checkpoint"),
        ("Saves", runner, "save_state"),
    ]:
        setattr(owner, name, measure(phase, getattr(owner, name)))
    measure("Command", cli.main)(["train", *flags])
    print(json.dumps(seconds))


if __name__ == "__main__":
    _run_command(sys.argv[1:])
