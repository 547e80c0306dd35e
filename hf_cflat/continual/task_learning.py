"""Learning one task: the method's hooks, its training, and the evaluation on all tasks so far."""

import logging
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import asdict
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from transformers import TrainerCallback

from hf_cflat.continual.config import ContinualConfig
from hf_cflat.continual.evaluation import evaluate_method, find_missing_tests, mask_missing_scores
from hf_cflat.continual.inference import Inference, make_encoder
from hf_cflat.continual.label_issues import find_collisions, write_label_issues
from hf_cflat.continual.learning_rates import fill_training_defaults
from hf_cflat.continual.plan import RunPlan
from hf_cflat.continual.progress import RunProgress
from hf_cflat.continual.regression import check_regression
from hf_cflat.continual.run_identity import get_global_batch_size
from hf_cflat.continual.state import LearnerState
from hf_cflat.continual.task_trainer import TaskTrainer
from hf_cflat.continual.view_loader import ViewLoader
from hf_cflat.data import LabeledImages, Task
from hf_cflat.distributed import propagate_rank_errors
from hf_cflat.formats.results import Counts, TaskRecord
from hf_cflat.methods import Method
from hf_cflat.methods.damped_lda import DampedLDA
from hf_cflat.models.lora import apply_lora
from hf_cflat.trainer.checkpoints import find_latest_checkpoint

logger = logging.getLogger("hf_cflat")


class _TrainingOutput(NamedTuple):
    rule_state: dict[str, Tensor]
    learning_rates: dict[str, float | None]
    counts: Counts
    sample_count: int
    seconds: float


def learn_task(
    plan: RunPlan,
    state: LearnerState,
    task: Task,
    tests: Sequence[Inference],
    loader: ViewLoader,
    progress: RunProgress,
    callbacks: Sequence[TrainerCallback],
) -> None:
    """Learn a task, and update `state` in place. Every rank must call this.

    Args:
        plan: The run's plan.
        state: The state after the previous task.
        task: The task to learn.
        tests: The test images of this task and of all before it.
        loader: Loads the task's training images.
        progress: The run's progress bar.
        callbacks: Passed to the task's trainer.
    """
    method, args = state.method, plan.args.for_task(task.index)
    args.output_dir = str(plan.directory.get_training_directory(task.index))
    rows_by_task = plan.evaluation_sets.rows_by_task[: task.index + 1]
    test_labels = np.concatenate([test.images.labels for test in tests])
    domains = {domain for domain, index in plan.evaluation_sets.first_task_by_domain.items() if index <= task.index}
    missing_tests = find_missing_tests(state.history[: plan.tasks[0].index], test_labels, rows_by_task, domains)
    # All tasks of a run are compared with the model that it started from, so that small drops cannot add up.
    regression = state.history[-1].regression if task.index > plan.tasks[0].index else None
    if plan.old_data.regression and not regression:
        regression = check_regression(method, plan.old_data.regression, args, loader)
    if isinstance(method, DampedLDA):
        method.reference_images = plan.old_data.reference

    state.rule_state = {}  # Free it: it is twice the size of the model.
    method.encode = make_encoder(method.model, args, loader)
    method.begin_task(task, torch.Generator().manual_seed(args.seed))
    method.model.to(args.device)
    images = method.training_images()
    training = _TrainingOutput({}, {}, Counts(), 0, 0.0)
    if images is not None:
        training = _train(plan, method, images, loader, args, [progress, *callbacks])
    progress.show_activity("evaluating")
    method.end_task(method.encode)

    scores = mask_missing_scores(evaluate_method(method, tests, rows_by_task), missing_tests)
    regression = (
        check_regression(method, plan.old_data.regression, args, loader, regression)
        if plan.old_data.regression
        else None
    )
    collisions = None
    if isinstance(method, DampedLDA):
        collisions = find_collisions(method)
        with propagate_rank_errors():
            if args.process_index == 0:
                write_label_issues(method, plan.directory.get_label_issues_path(task.index))
    progress.end_task(has_trained=images is not None)
    state.rule_state = training.rule_state
    state.history.append(
        TaskRecord(
            class_names=task.class_names,
            rates=training.learning_rates,
            scores=scores,
            counts=training.counts,
            timed_samples=training.sample_count,
            timed_seconds=training.seconds,
            domain=task.domain,
            dataset=plan.dataset_id,
            regression=regression,
            collisions=collisions or None,
            merged_domains=list(task.merged_domains) or None,
            test_digests=plan.evaluation_sets.digests[: task.index + 1],
        )
    )


def _train(
    plan: RunPlan,
    method: Method,
    images: LabeledImages,
    loader: ViewLoader,
    args: ContinualConfig,
    callbacks: list[TrainerCallback],
) -> _TrainingOutput:
    """Train the method's model, from the task's latest checkpoint if it has one."""
    fill_training_defaults(args, method)
    checkpoint = find_latest_checkpoint(Path(str(args.output_dir)))
    if checkpoint:
        logger.info(f"Resuming from {checkpoint}.")
    with apply_lora(method.model.backbone, args.lora_rank, args.seed) if args.lora_rank else nullcontext():
        step_size = get_global_batch_size(plan.manifest)
        trainer = TaskTrainer(method, images, loader, args, step_size, plan.planned_tasks, callbacks)
        trainer.run_dir = plan.directory.path
        sample_count, seconds = trainer.learn(str(checkpoint) if checkpoint else None)
    if trainer.rule.is_below_min_steps:
        logger.info(f"This task has fewer than min_steps={args.min_steps} steps, so it used the plain gradient.")
    learning_rates = {name: getattr(args, name) for name in ("learning_rate", "head_learning_rate")}
    counts = Counts(**asdict(trainer.rule.counts))
    return _TrainingOutput(trainer.gather_rule_state(), learning_rates, counts, sample_count, seconds)
