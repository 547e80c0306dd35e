"""Measure how a task's time and the peak memory grow over a run. Flags other than --copies go to `hf-cflat train`."""

import argparse
import resource
import sys
import tempfile
import time
from collections.abc import Sequence
from contextlib import redirect_stdout

import datasets
import rich
from rich.table import Table
from transformers import TrainerCallback

from hf_cflat import ContinualConfig, ContinualLearner
from hf_cflat.cli.settings import parse_settings

_MAXRSS_UNITS_PER_GIB = 2**30 if sys.platform == "darwin" else 2**20


class _UsageRecorder(TrainerCallback):
    """Records the processor time and the peak resident memory at its creation, and after each task."""

    def __init__(self) -> None:
        self.cpu_seconds = [time.process_time()]
        self.peak_gib = [0.0]

    def on_task_end(self, args: ContinualConfig, task_index: int) -> None:
        self.cpu_seconds.append(time.process_time())
        self.peak_gib.append(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / _MAXRSS_UNITS_PER_GIB)


def main(argv: Sequence[str]) -> Table:
    """Train a run, and return a table with a row for each tenth of its tasks.

    Args:
        argv: The command-line arguments.
    """
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--copies", type=int, default=1, help="Train on this many copies of the training split.")
    options, flags = parser.parse_known_args(argv)
    with tempfile.TemporaryDirectory() as directory, redirect_stdout(None):
        args = parse_settings(ContinualConfig, [*flags, "--output_dir", directory], parser.prog, "", ["dataset_name"])
        dataset = datasets.load_dataset(args.dataset_name)
        dataset["train"] = datasets.concatenate_datasets([dataset["train"]] * options.copies)
        recorder = _UsageRecorder()
        learner = ContinualLearner(args, [recorder])
        learner.train(dataset)
    table = Table("Up to task", "CPU seconds per task", "Peak GiB", title=learner.args.method)
    stride = max(len(learner.history) // 10, 1)
    for task_count in range(stride, len(recorder.cpu_seconds), stride):
        seconds_per_task = (recorder.cpu_seconds[task_count] - recorder.cpu_seconds[task_count - stride]) / stride
        table.add_row(str(task_count), f"{seconds_per_task:.2f}", f"{recorder.peak_gib[task_count]:.2f}")
    return table


if __name__ == "__main__":
    rich.print(main(sys.argv[1:]))
