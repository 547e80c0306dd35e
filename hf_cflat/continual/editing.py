"""Validating an edit of a saved task's classes, and saving its result as the next task of a run."""

import logging
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path

from hf_cflat.continual.config import ContinualConfig
from hf_cflat.continual.evaluation import create_unmeasured_scores
from hf_cflat.continual.results import build_results, get_versions
from hf_cflat.continual.run_directory import RunDirectory
from hf_cflat.continual.run_identity import build_manifest, find_run_to_resume
from hf_cflat.continual.saved_task import SavedTask, get_exemplars_directory
from hf_cflat.continual.state import LearnerState, load_state, save_state
from hf_cflat.continual.trained_images import TrainedImages
from hf_cflat.data.class_names import clean_name, match_names
from hf_cflat.distributed import is_main_process, propagate_rank_errors
from hf_cflat.errors import InputError
from hf_cflat.formats.edits import ClassEdit
from hf_cflat.formats.results import HEAD, RESULTS_NAME, TaskRecord
from hf_cflat.methods.editing import edit_classes
from hf_cflat.serialization import write_json
from hf_cflat.validation import format_suggestion

logger = logging.getLogger("hf_cflat")


def build_edit(
    class_names: Sequence[str], remove: Sequence[str], rename: Mapping[str, str], merge: Mapping[str, Sequence[str]]
) -> ClassEdit:
    """Validate the arguments of `ContinualLearner.edit`. Names are matched as a dataset's are.

    Args:
        class_names: The model's classes.
        remove: The classes to remove.
        rename: The new name of each class to rename.
        merge: The classes to merge, by the name of their union.
    """
    for new_name, members in merge.items():
        if isinstance(members, str) or len(members) < 2:
            raise InputError(f"merge gives {members!r} for {new_name!r}. Give two or more classes.")
    groups = [(None, [remove] if isinstance(remove, str) else remove), *merge.items()]
    groups += [(new_name, [name]) for name, new_name in rename.items()]
    spellings = [spelling for _, members in groups for spelling in members]
    if not spellings:
        raise InputError("The edit is empty. Give remove, rename or merge.")
    for name in (*spellings, *merge, *rename.values()):
        if not isinstance(name, str) or not name.strip():
            raise InputError(f"{name!r} is not a class name. Give a string that is not blank.")

    matches = match_names(spellings, class_names, exact=False)
    known_names = set(class_names)
    for spelling in spellings:
        if matches[spelling] not in known_names:
            suggestion = format_suggestion(spelling, class_names) or " Its classes are in its config.json."
            raise InputError(f"The model has no class {spelling!r}.{suggestion}")
    name, count = Counter(matches[spelling] for spelling in spellings).most_common(1)[0]
    if count > 1:
        raise InputError(f"The edit names the class {name!r} {count} times. Name each class once.")

    new_names = {matches[name]: new_name and clean_name(new_name) for new_name, members in groups for name in members}
    resulting_names = [name for name in class_names if name not in new_names]
    resulting_names += [clean_name(new_name) for new_name, _ in groups if new_name]
    if not resulting_names:
        raise InputError("The edit removes every class. Keep at least one.")
    name, count = Counter(resulting_names).most_common(1)[0]
    if count > 1:
        raise InputError(f"The edit leaves {count} classes named {name!r}. Choose another name, or merge them.")
    return ClassEdit(new_names=new_names)


def execute_edit(args: ContinualConfig, start: SavedTask, edit: ClassEdit) -> tuple[LearnerState, SavedTask]:
    """Save an edit as the task after `start`, in `args.output_dir`. Every rank must call this.

    Args:
        args: The resolved settings.
        start: The task to edit.
        edit: The result of `build_edit`.

    Returns:
        The state after the edit, and its saved task.
    """
    directory = RunDirectory(Path(str(args.output_dir)))
    with propagate_rank_errors():
        start.check_not_failed()
        status = directory.read_status()
        if find_run_to_resume(directory, status, start):
            raise InputError(
                f"{directory.path} holds a run that does not end with this task. "
                "Edit that run's last task, or choose another output_dir."
            )
        state = load_state(args, start)
        edit_classes(state.method, edit)
    model = state.method.model
    state.history.append(
        TaskRecord(class_names=[], scores={HEAD: create_unmeasured_scores(model.task_sizes)}, edit=edit)
    )
    state.rule_state = {}
    task_directory = directory.get_task_directory(start.index + 1).absolute()
    with directory.acquire_lock(build_manifest(args, start, "edit"), status), propagate_rank_errors():
        if is_main_process():
            kept_labels = [labels[0] for labels in edit.group_labels(start.class_names).values()]
            TrainedImages.read(start).select_classes(kept_labels).write(task_directory)
            save_state(state, args, task_directory, exemplars_directory=get_exemplars_directory(task_directory))
            results = build_results(state.history, args.to_dict(), model.class_names, get_versions(args))
            write_json(directory.path / RESULTS_NAME, results.to_dict())
    logger.info(f"Saved {directory.get_task_directory(start.index + 1)}: {edit.describe()}.")
    return state, SavedTask.read(task_directory)
