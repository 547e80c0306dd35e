"""Deciding whether a call resumes the run in its output directory, starts a new one there, or conflicts with it."""

from accelerate.utils import gather_object

from hf_cflat.continual.config import ContinualConfig
from hf_cflat.continual.run_directory import RunDirectory, RunStatus
from hf_cflat.continual.saved_task import SavedTask
from hf_cflat.errors import InputError
from hf_cflat.formats.manifests import RunManifest

BATCH_SETTINGS = ("per_device_train_batch_size", "gradient_accumulation_steps")
_NESTED_SETTINGS = ("method_options", "accelerator_config")


def build_manifest(args: ContinualConfig, start: SavedTask | None, data_digest: str | None = None) -> RunManifest:
    """Return the manifest of a run.

    Args:
        args: The run's settings.
        start: The task that it continues, if any.
        data_digest: The digest of its images and labels, once they have been read.
    """
    settings = args.get_result_affecting_settings()
    if start:  # Its digest identifies the model, and a saved task does not store a local base model's path.
        del settings["model_name_or_path"]
    return RunManifest(
        settings=settings,
        unset_settings=sorted(settings.keys() - args.get_given_settings().keys()),
        world_size=args.world_size,
        start=start.digest if start else None,
        data=data_digest,
    )


def get_global_batch_size(manifest: RunManifest) -> int:
    """Return the images in one step, over all ranks.

    Args:
        manifest: The run's manifest.
    """
    settings: dict = manifest.settings
    rank_count = 1 if settings["accelerator_config"]["split_batches"] else manifest.world_size
    return settings["per_device_train_batch_size"] * settings["gradient_accumulation_steps"] * rank_count


def find_run_to_resume(directory: RunDirectory, status: RunStatus, start: SavedTask | None) -> RunManifest | None:
    """Return the run that a call must match, or None if it may start a new one in the directory.

    Args:
        directory: The output directory.
        status: What it holds.
        start: The task that the call continues. `learn` may add a run to the directory that ends with this task.
    """
    if start is None:
        return status.manifest
    has_only_failed = not status.task_indices and directory.get_failed_directory(start.index + 1).is_dir()
    if has_only_failed or (status.task_indices[-1:] == [start.index] and _holds_task(directory, start)):
        return status.manifest if directory.has_checkpoint_after(start.index) else None
    return status.manifest


def find_original_start(directory: RunDirectory, status: RunStatus, start: SavedTask | None) -> SavedTask | None:
    """If the directory's run has itself learned `start`, return the task from which that run began.

    That is the case when a `learn` command is repeated after it has pushed to the repo that it reads.

    Args:
        directory: The output directory.
        status: What it holds.
        start: The task that the call continues.
    """
    if not (start and status.manifest and start.index in status.task_indices and _holds_task(directory, start)):
        return None
    if start.history[-1].edit:
        return None
    return next((task for task in start.list_ancestors() if task.digest == status.manifest.start), None)


def count_kept_tasks(directory: RunDirectory, status: RunStatus, start: SavedTask | None) -> int:
    """Return the number of first tasks that `overwrite_output_dir` keeps: up to `start`, if the directory holds it.

    Args:
        directory: The output directory.
        status: What it holds.
        start: The task that the call continues.
    """
    return start.index + 1 if start and start.index in status.task_indices and _holds_task(directory, start) else 0


def check_same_run(directory: RunDirectory, saved: RunManifest, current: RunManifest, given_only: bool = False) -> None:
    """Raise `InputError` that names the first difference between a saved run and the current call.

    Args:
        directory: The output directory.
        saved: Its manifest.
        current: The manifest of the current call.
        given_only: Whether to skip the settings that the caller did not give.
    """
    difference = _find_difference(saved, current, current.unset_settings if given_only else [])
    if difference:
        raise InputError(
            f"{directory.path} holds another run, with {difference}. "
            "Choose another output_dir, or repeat that run's settings to resume it, or set overwrite_output_dir."
        )


def check_same_on_all_ranks(manifest: RunManifest) -> None:
    """Raise `InputError` if the ranks have different settings or data. Every rank must call this.

    Args:
        manifest: This rank's manifest.
    """
    first, *others = gather_object([manifest])
    for difference in filter(None, (_find_difference(other, first, []) for other in others)):
        raise InputError(f"The machines differ: one has {difference}. Give all the same settings and data.")


def _holds_task(directory: RunDirectory, task: SavedTask) -> bool:
    return SavedTask.read(directory.get_task_directory(task.index)).digest == task.digest


def _find_difference(saved: RunManifest, current: RunManifest, skipped_settings: list[str]) -> str | None:
    if saved.world_size != current.world_size and get_global_batch_size(saved) == get_global_batch_size(current):
        skipped_settings = [*skipped_settings, *BATCH_SETTINGS]
    for name, value in current.settings.items():
        # A setting that only one release has is not compared, and nor is such a key of a nested setting.
        saved_value = saved.settings.get(name, value)
        if name in _NESTED_SETTINGS and isinstance(saved_value, dict) and isinstance(value, dict):
            saved_value = {key: saved_value.get(key, value[key]) for key in value}
        if saved_value != value and name not in skipped_settings:
            return f"{name}={saved.settings[name]!r}, not {value!r}"
    if saved.start != current.start:
        return "another task to start from"
    if current.data and saved.data != current.data:
        return "other data"
    return None
