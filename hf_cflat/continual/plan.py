"""Planning one call of `train` or `learn`. It validates all input, and writes nothing to the disk or the Hub."""

import hashlib
import logging
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from itertools import count, starmap
from pathlib import Path
from typing import NamedTuple

from hf_cflat.continual.checks import check_integrations
from hf_cflat.continual.config import ContinualConfig
from hf_cflat.continual.old_data import OLD_DATA_SETTINGS, OldData, read_old_data
from hf_cflat.continual.overwriting import list_replaced_paths
from hf_cflat.continual.resolve import describe_choices, resolve_config
from hf_cflat.continual.run_directory import RunDirectory, RunStatus
from hf_cflat.continual.run_identity import (
    build_manifest,
    check_same_run,
    count_kept_tasks,
    find_original_start,
    find_run_to_resume,
    get_global_batch_size,
)
from hf_cflat.continual.saved_task import SavedTask, get_hub_id
from hf_cflat.continual.state import LearnerState, load_state
from hf_cflat.continual.trained_images import TrainedImages
from hf_cflat.continual.uploads import check_repository
from hf_cflat.data import (
    Data,
    EvaluationSets,
    LabeledImages,
    Task,
    read_train_and_test,
    read_with_inherited_fallback,
    select_evaluation_sets,
    split_into_tasks,
)
from hf_cflat.data.images import MapJobs
from hf_cflat.errors import InputError
from hf_cflat.formats.edits import list_classes_by_task
from hf_cflat.formats.manifests import RunManifest
from hf_cflat.hub import HubRepo
from hf_cflat.methods import METHODS, Method
from hf_cflat.models.lora import find_lora_targets

logger = logging.getLogger("hf_cflat")


@dataclass(frozen=True)
class RunPlan:
    """Everything that `execute_run` needs besides the learner's state.

    Args:
        args: The resolved settings.
        choices: The values that the resolver chose, for the log.
        directory: The output directory.
        status: What it held when the run was planned.
        manifest: The run's manifest. For a resumed run, it is the saved one.
        tasks: The tasks of this call, including those that are already saved.
        evaluation_sets: The test images of every task, including those of earlier calls.
        trained_images: The training images of earlier calls.
        old_data: The `regression_dataset` and the `reference_dataset`.
        class_order: The names of all classes, in the order of the model's labels.
        planned_tasks: The number of tasks for Turbo's schedule, if it is known.
        dataset_id: The dataset's Hub id, if it has one.
        repo: The repo to push to, if any.
        replaced_paths: What `overwrite_output_dir` deletes when the run begins.
    """

    args: ContinualConfig
    choices: str
    directory: RunDirectory
    status: RunStatus
    manifest: RunManifest
    tasks: list[Task]
    evaluation_sets: EvaluationSets
    trained_images: TrainedImages
    old_data: OldData
    class_order: list[str]
    planned_tasks: int | None
    dataset_id: str | None
    repo: HubRepo | None
    replaced_paths: Sequence[Path] = ()


class _RunInputs(NamedTuple):
    """The arguments of `plan_run` that locate and read the images."""

    dataset: Data | None
    old_datasets: Mapping[str, Data]
    map_jobs: MapJobs


def plan_run(
    config: ContinualConfig,
    dataset: Data | None,
    start: SavedTask | None,
    old_datasets: Mapping[str, Data] | None = None,
    map_jobs: MapJobs = starmap,
) -> tuple[RunPlan, LearnerState]:
    """Return the plan of a run, and the state after the latest task that it has saved.

    Args:
        config: The caller's settings.
        dataset: The data, or None for `config.dataset_name`.
        start: The task to continue, or None to start from the base model.
        old_datasets: Objects that replace the paths `regression_dataset` and `reference_dataset`, by setting name.
        map_jobs: Runs the jobs that hash the tasks' images.

    Raises:
        InputError: The settings, the model, the data, the output directory or the repo is invalid.
    """
    if start:
        start.check_not_failed()
    directory = RunDirectory(Path(str(config.output_dir)))
    status = directory.read_status()
    inputs = _RunInputs(dataset, old_datasets or {}, map_jobs)
    if config.overwrite_output_dir:
        return _plan_overwrite(start, config, inputs, directory, status)
    original_start = find_original_start(directory, status, start)
    if original_start:
        with suppress(InputError), _log_only_on_success():  # With other settings or data, the call is a new run.
            return _plan_from(original_start, config, inputs, directory, status)
    return _plan_from(start, config, inputs, directory, status)


@contextmanager
def _log_only_on_success() -> Iterator[None]:
    """Defer the block's log records, and discard them if it raises."""
    records: list[logging.LogRecord] = []

    def defer_record(record: logging.LogRecord) -> bool:
        records.append(record)
        return False

    logger.addFilter(defer_record)
    try:
        yield
    finally:
        logger.removeFilter(defer_record)
    for record in records:
        logger.handle(record)


def _plan_overwrite(
    start: SavedTask | None, config: ContinualConfig, inputs: _RunInputs, directory: RunDirectory, status: RunStatus
) -> tuple[RunPlan, LearnerState]:
    """Plan the run as if the earlier run's output were already deleted."""
    kept_count = count_kept_tasks(directory, status, start)
    sources = [getattr(config, name) for name in ("model_name_or_path", "dataset_name", *OLD_DATA_SETTINGS)]
    paths = list_replaced_paths(directory, kept_count, [*sources, inputs.dataset, start and start.directory])
    remaining = RunStatus(None, [index for index in status.task_indices if index < kept_count]) if paths else status
    plan, state = _plan_from(start, config, inputs, directory, remaining)
    return replace(plan, status=status, replaced_paths=paths), state


def _plan_from(
    start: SavedTask | None, config: ContinualConfig, inputs: _RunInputs, directory: RunDirectory, status: RunStatus
) -> tuple[RunPlan, LearnerState]:
    first_index = start.index + 1 if start else 0
    next_index = next(index for index in count(first_index) if index not in status.task_indices)
    saved = find_run_to_resume(directory, status, start)
    if saved and directory.get_failed_directory(next_index).is_dir():  # The task may be repeated with another limit.
        saved = saved.model_copy(update={"settings": saved.settings | {"max_accuracy_drop": config.max_accuracy_drop}})
    args = _resolve_for_resume(config, start, directory, saved) if saved else resolve_config(config)
    check_integrations(args)
    if saved and status.task_indices and status.task_indices[-1] != next_index - 1:
        raise InputError(
            f"{directory.path} holds task-{status.task_indices[-1]} but no task-{next_index}. "
            "Restore that task to resume the run, or choose another output_dir."
        )

    trained_images = TrainedImages.read(start)
    tasks, evaluation_sets = _read_tasks(args, inputs, start, trained_images)
    class_order = [*(start.class_names if start else []), *(name for task in tasks for name in task.class_names)]
    manifest = build_manifest(args, start, _verify_images(tasks, evaluation_sets.additional_images, class_order))
    if saved:
        check_same_run(directory, saved, manifest)
    latest_task = SavedTask.read(directory.get_task_directory(next_index - 1)) if next_index > first_index else start
    state = load_state(args, latest_task)
    remaining_tasks = tasks[next_index - first_index :]
    if remaining_tasks:
        _check_method(state.method, remaining_tasks, args, get_global_batch_size(saved or build_manifest(args, start)))
    repo = _get_repo(args, directory)
    check_repository(repo, state.history, more_to_come=bool(remaining_tasks))

    tasks = [state.method.drop_unused_images(task) for task in tasks]
    old_data = read_old_data(args, inputs.old_datasets, state, tasks, trained_images)
    is_edited = start and start.history[-1].edit  # An edit replaces the manifest, and with it the data's digest.
    is_repeated = _repeats_data(status.manifest, manifest) or (is_edited and trained_images.contains_tasks(tasks))
    if is_repeated and not saved:
        raise InputError(f"task-{first_index - 1} has already learned this data. Give new data.")
    plan = RunPlan(
        args=args,
        choices=describe_choices(config, args),
        directory=directory,
        status=status,
        manifest=saved or manifest,
        tasks=tasks,
        evaluation_sets=evaluation_sets,
        trained_images=trained_images,
        old_data=old_data,
        class_order=class_order,
        planned_tasks=args.planned_tasks or (None if start else len(tasks)),
        dataset_id=get_hub_id(args.dataset_name) if inputs.dataset is None else None,
        repo=repo,
    )
    return plan, state


def _repeats_data(previous: RunManifest | None, current: RunManifest) -> bool:
    return previous is not None and previous.data == current.data and previous.start != current.start


def _resolve_for_resume(
    config: ContinualConfig, start: SavedTask | None, directory: RunDirectory, saved: RunManifest
) -> ContinualConfig:
    current = build_manifest(config, start)
    check_same_run(directory, saved, current, given_only=True)
    unset_in_both = saved.settings.keys() & set(saved.unset_settings) & set(current.unset_settings)
    args = resolve_config(config, {name: saved.settings[name] for name in unset_in_both})
    check_same_run(directory, saved, build_manifest(args, start))
    return args


def _read_tasks(
    args: ContinualConfig, inputs: _RunInputs, start: SavedTask | None, trained_images: TrainedImages
) -> tuple[list[Task], EvaluationSets]:
    history, known_names = (start.history, start.class_names) if start else ([], [])
    read_splits = partial(
        read_train_and_test,
        inputs.dataset,
        map_jobs=inputs.map_jobs,
        seed=args.class_order_seed,
        trained_hashes=trained_images.hashes,
        unrecorded_class_names=known_names[: trained_images.unrecorded_class_count],
        exempt_class_names=known_names[: trained_images.exempt_class_count],
    )
    train, test = read_with_inherited_fallback(read_splits, args, start.settings if start else {})
    tasks = split_into_tasks(train, test, args, known_names, len(history))
    earlier_tasks = list(zip(list_classes_by_task(history), (record.domains for record in history), strict=True))
    return tasks, select_evaluation_sets(test, earlier_tasks, tasks, args)


def _verify_images(tasks: list[Task], other_tests: LabeledImages, class_order: list[str]) -> str:
    """Raise `InputError` for unreadable images, and return the digest of the tasks' data."""
    digests = []
    for task in tasks:
        digests += [task.train.verify(class_order, task.train_hashes), task.test.verify(class_order, task.test_hashes)]
    other_tests.verify(class_order)
    return hashlib.sha256(repr([class_order, digests]).encode()).hexdigest()


def _get_repo(args: ContinualConfig, directory: RunDirectory) -> HubRepo | None:
    if not args.push_to_hub:
        return None
    repo_id = args.hub_model_id or directory.path.absolute().name
    return HubRepo(repo_id, args.hub_private_repo, args.hub_include_exemplars, args.hub_token)


def _check_method(method: Method, tasks: list[Task], args: ContinualConfig, global_batch_size: int) -> None:
    """Raise `InputError` if the method or its model cannot learn these tasks with these settings."""
    model = method.model
    class_names = [*model.class_names, *(name for task in tasks for name in task.class_names)]
    for task in tasks:
        if task.known_labels and not method.takes_known_classes:
            alternatives = ", ".join(sorted(name for name, other in METHODS.items() if other.takes_known_classes))
            raise InputError(
                f"{args.method} cannot take more images of a known class, and task {task.index} has some of "
                f"{class_names[task.known_labels[0]]!r}. Remove them, or train with one of: {alternatives}."
            )
        if task.index and len(task.present_labels) == 1 and method.needs_two_classes:
            raise InputError(
                f"{args.method} learns only to separate the classes of a task, and task {task.index} has one. "
                "Add images of another class, or use another method."
            )
    method.check(tasks)
    if args.lora_rank:
        find_lora_targets(model.backbone)
    # Recomputing a BatchNorm layer would update its statistics twice.
    can_recompute = model.backbone.network.supports_gradient_checkpointing and not model.has_batch_norm()
    if args.activation_checkpointing and not can_recompute:
        raise InputError("This model cannot use activation_checkpointing. Use gradient_accumulation_steps instead.")
    min_image_count = min(len(task.train) for task in tasks)
    if args.dataloader_drop_last and min_image_count < global_batch_size:
        raise InputError(f"dataloader_drop_last leaves no batch of a task of {min_image_count} images. Turn it off.")
