"""Executing a planned run: the loop over its tasks, with the saves and the uploads."""

import logging
import shutil
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path
from typing import NoReturn

import torch
from transformers import TrainerCallback

from hf_cflat.continual.decoder_pool import DecoderPool
from hf_cflat.continual.feature_store import FeatureStore
from hf_cflat.continual.inference import Inference
from hf_cflat.continual.plan import RunPlan
from hf_cflat.continual.progress import RunProgress
from hf_cflat.continual.results import build_results, get_versions, list_tasks_with_changed_tests, print_results
from hf_cflat.continual.run_identity import check_same_on_all_ranks, get_global_batch_size
from hf_cflat.continual.saved_task import get_exemplars_directory
from hf_cflat.continual.state import LearnerState, save_state
from hf_cflat.continual.task_learning import learn_task
from hf_cflat.continual.uploads import TaskUploader
from hf_cflat.continual.view_loader import ViewLoader
from hf_cflat.data import Task
from hf_cflat.data.files import format_name_sample
from hf_cflat.diagnostics import GradientDiagnostics
from hf_cflat.distributed import propagate_rank_errors
from hf_cflat.errors import RegressionError
from hf_cflat.formats.results import RESULTS_NAME, Results
from hf_cflat.models.networks import has_trained_head
from hf_cflat.serialization import write_json
from hf_cflat.trainer.signals import defer_signals

logger = logging.getLogger("hf_cflat")


def execute_run(
    plan: RunPlan, state: LearnerState, pool: DecoderPool, callbacks: Sequence[TrainerCallback] = ()
) -> Results:
    """Learn, save and upload the tasks that remain, and return the results. Every rank must call this.

    Args:
        plan: The result of `plan_run`.
        state: The state that `plan_run` returned. It is updated in place after each task.
        pool: Decodes the images.
        callbacks: Passed to the trainer of every task. One with a method `on_task_end(args, task_index)` also has
            that called after each task's save.

    Raises:
        SaveError: A save has failed, or all tasks are saved but an upload has failed.
        RegressionError: A task has exceeded `max_accuracy_drop`. It is the last record of `state.history`.
    """
    args, directory = plan.args, plan.directory
    if args.gradient_diagnostics and not any(isinstance(callback, GradientDiagnostics) for callback in callbacks):
        callbacks = [*callbacks, GradientDiagnostics()]
    check_same_on_all_ranks(plan.manifest)
    with TaskUploader(plan.repo, base_model=args.model_name_or_path) as uploader:
        with directory.acquire_lock(plan.manifest, plan.status, plan.replaced_paths):
            _log_plan(plan)
            if not state.history and has_trained_head(state.method.model.backbone.network):
                logger.info(f"train drops the classes of {args.model_name_or_path}. `hf-cflat learn` keeps them.")
            if len(state.history) > plan.tasks[0].index:
                logger.info(f"Resuming after {directory.get_task_directory(len(state.history) - 1)}.")
                _finalize_task(plan, state, uploader)
            _learn_remaining_tasks(plan, state, pool, uploader, callbacks)
            if state.history[-1].has_failed:
                _reject_task(plan, state)
        results = _build_results(plan, state)
        if args.process_index == 0:
            print_results(results)
            if changed_tasks := list_tasks_with_changed_tests(state.history):
                logger.warning(f"Forgetting is null, because the test images of task {changed_tasks[0]} have changed.")
        uploader.wait()
    return results


def _learn_remaining_tasks(
    plan: RunPlan, state: LearnerState, pool: DecoderPool, uploader: TaskUploader, callbacks: Sequence[TrainerCallback]
) -> None:
    args, test_sets = plan.args, plan.evaluation_sets.images_by_task
    progress = RunProgress(len(state.history), len(test_sets), args.process_index != 0 or bool(args.disable_tqdm))
    loader = ViewLoader(args, pool)
    with (
        closing(progress),
        closing(FeatureStore(plan.directory.path)) as store,
        loader.with_new_cache() as test_loader,
    ):
        tests = [Inference(state.method.model, images, args, store, test_loader) for images in test_sets]
        for task in plan.tasks[len(state.history) - plan.tasks[0].index :]:
            progress.task_index = task.index
            if plan.manifest.start:
                _log_classes(task, plan.class_order)
            with loader.with_new_cache() as task_loader:
                learn_task(plan, state, task, tests[: task.index + 1], task_loader, progress, callbacks)
            if state.history[-1].has_failed:
                break
            _save_task(plan, state, plan.directory.get_task_directory(task.index))
            _finalize_task(plan, state, uploader)
            for callback in callbacks:
                if hasattr(callback, "on_task_end"):
                    callback.on_task_end(args, task.index)
        progress.show_activity("done")


def _reject_task(plan: RunPlan, state: LearnerState) -> NoReturn:
    """Save the latest task apart from the run's tasks, in place of any earlier failed attempt."""
    directory = plan.directory.get_failed_directory(len(state.history) - 1)
    if plan.args.process_index == 0:
        shutil.rmtree(directory, ignore_errors=True)
    _save_task(plan, state, directory)
    _write_results(plan, state)
    if plan.args.process_index == 0:
        print_results(_build_results(plan, state))
    raise RegressionError(
        f"The old classes lost more than max_accuracy_drop={plan.args.max_accuracy_drop:g} points. "
        f"The task is saved as {directory}, and nothing was pushed."
    )


def _save_task(plan: RunPlan, state: LearnerState, directory: Path) -> None:
    with defer_signals(), propagate_rank_errors():
        if plan.args.process_index == 0:
            plan.trained_images.add_tasks(plan.tasks[: len(state.history) - plan.tasks[0].index]).write(directory)
            save_state(state, plan.args, directory, exemplars_directory=get_exemplars_directory(directory))


def _finalize_task(plan: RunPlan, state: LearnerState, uploader: TaskUploader) -> None:
    """Do what follows a task's save. A resumed run repeats it, since a kill may have come in between."""
    _write_results(plan, state)
    # With a limit, a later task of the run may still fail.
    if plan.args.max_accuracy_drop is None or len(state.history) > plan.tasks[-1].index:
        uploader.submit(plan.directory.list_task_directories())


def _write_results(plan: RunPlan, state: LearnerState) -> None:
    with propagate_rank_errors():
        if plan.args.process_index == 0:
            write_json(plan.directory.path / RESULTS_NAME, _build_results(plan, state).to_dict())
            plan.directory.delete_checkpoints(len(state.history) - 1)


def _build_results(plan: RunPlan, state: LearnerState) -> Results:
    return build_results(state.history, plan.args.to_dict(), plan.class_order, get_versions(plan.args))


def _log_plan(plan: RunPlan) -> None:
    args, manifest = plan.args, plan.manifest
    if plan.replaced_paths:
        logger.info(f"overwrite_output_dir has deleted the output of an earlier run in {plan.directory.path}.")
    if plan.choices:
        logger.info(f"Resolved settings: {plan.choices}.")
    if manifest.world_size != args.world_size:
        batch_size = get_global_batch_size(manifest)
        logger.info(f"The run began on {manifest.world_size} ranks, and keeps its {batch_size} images a step.")
    if args.device.type == "cuda" and args.world_size == 1 and torch.cuda.device_count() > 1:
        logger.warning("Using one GPU. To use all, run `accelerate launch scripts/train.py`.")


def _log_classes(task: Task, class_order: list[str]) -> None:
    new_names = format_name_sample(task.class_names)
    known_names = format_name_sample([class_order[label] for label in task.known_labels])
    logger.info(f"New classes: {new_names or 'none'}. Known classes: {known_names or 'none'}.")
