"""Complete runs with Turbo, evaluation and saving included, against C-Flat as the reference toolkits run it."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from unittest.mock import patch

from torch import Tensor, nn
from transformers import TrainerCallback

from hf_cflat import ContinualLearner
from hf_cflat.continual.inference import Inference
from hf_cflat.continual.task_trainer import TaskTrainer
from hf_cflat.methods import Batch
from hf_cflat.vit import Layout
from scripts.benchmark.timing import RoundRobinTimer, format_ratio, raise_on_failure, run_interleaved
from scripts.benchmark.workload import Row, Workload

HEADER = ["Workload", "Method", "Passes", "Seconds", "Baseline's seconds", "Speed-up"]


@contextmanager
def disable_shared_computation() -> Iterator[None]:
    """Run frozen modules in every pass, cache no test feature, and compute all rows of the last block."""
    forward_block, run_inference = Layout.forward_block, Inference.run
    compute_loss, precompute_batch = TaskTrainer.compute_loss, TaskTrainer._precompute_batch

    def compute_uncached_loss(trainer: TaskTrainer, model: nn.Module, inputs: Batch, **kwargs: object) -> Tensor:
        return compute_loss(trainer, model, precompute_batch(trainer, inputs))

    def run_uncached_inference(inference: Inference, select_outputs: Callable) -> dict[str, Tensor]:
        uncached = Inference(
            inference.model, inference.images, inference.args, None, inference.loader, inference.augmenter
        )
        return run_inference(uncached, select_outputs)

    def forward_all_rows(layout: Layout, block: nn.Module, tokens: Tensor, rows: slice = slice(None)) -> list[Tensor]:
        return [output[:, rows] for output in forward_block(layout, block, tokens)]

    with ExitStack() as stack:
        stack.enter_context(patch.object(TaskTrainer, "_precompute_batch", lambda trainer, inputs: inputs))
        stack.enter_context(patch.object(TaskTrainer, "compute_loss", compute_uncached_loss))
        stack.enter_context(patch.object(Inference, "run", run_uncached_inference))
        stack.enter_context(patch.object(Layout, "forward_block", forward_all_rows))
        yield


def measure_runs(workload: Workload) -> Iterator[Row]:
    """Yield the row of one method. A turn is a task.

    Args:
        workload: The method, the model and the data. Its `turn_count` is the number of tasks.
    """
    participants = {name: partial(_run_participant, workload, name == "baseline") for name in ("turbo", "baseline")}
    turbo, baseline = raise_on_failure(run_interleaved(participants, workload.turn_count, workload.timeout))
    yield [
        workload.name,
        workload.settings["method"],
        f"{turbo.return_value:.2f}",
        f"{sum(turbo.seconds):.0f}",
        f"{sum(baseline.seconds):.0f}",
        format_ratio(baseline.seconds, turbo.seconds),
    ]


@dataclass
class _TaskTimer(TrainerCallback):
    timer: RoundRobinTimer

    def on_task_end(self, args: object, task_index: int) -> None:
        self.timer.wait_for_turn()


def _run_participant(workload: Workload, is_baseline: bool, timer: RoundRobinTimer) -> float | None:
    overrides = {"rule": "cflat", "plain_steps": 0} if is_baseline else {}
    with (
        workload.create_config(num_tasks=workload.turn_count, **overrides) as args,
        disable_shared_computation() if is_baseline else nullcontext(),
    ):
        timer.wait_for_turn()
        return ContinualLearner(args, [_TaskTimer(timer)]).train()["passes_per_step"]
