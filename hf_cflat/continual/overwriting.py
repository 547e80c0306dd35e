"""`overwrite_output_dir`: finding what an earlier run wrote, and nothing else."""

import os
import re
from collections.abc import Iterable, Sequence
from pathlib import Path

from hf_cflat.continual.run_directory import RunDirectory
from hf_cflat.continual.saved_task import EXEMPLARS_DIRECTORY_NAME, MODEL_FILES
from hf_cflat.continual.trained_images import HASHES_DIRECTORY_NAME
from hf_cflat.errors import InputError
from hf_cflat.formats.diagnostics import FLATNESS, GRADIENTS
from hf_cflat.formats.manifests import RUN_NAME, TaskManifest
from hf_cflat.formats.results import LEARNER_NAME, RESULTS_NAME
from hf_cflat.methods import METHODS
from hf_cflat.serialization import RULE_STATE_NAME

_TASK_PATTERN = r"(?:failed-)?task-(\d+)"
_FIX = "Move it, or choose another output_dir. Nothing was deleted."


def list_replaced_paths(directory: RunDirectory, first_index: int, inputs: Iterable[object]) -> list[Path]:
    """Return the files and directories to delete, in an order in which a kill leaves a valid, shorter run.

    Args:
        directory: The output directory, after `read_status` has accepted it.
        first_index: The first task to delete. Earlier ones stay.
        inputs: The new run's models and datasets. Those that are not paths are ignored.

    Raises:
        InputError: A directory to delete holds a file that no run wrote, or one of the `inputs`.
    """
    root = directory.path
    if not (root / RUN_NAME).is_file():
        return []

    def find_paths(parent: Path, pattern: str) -> list[Path]:
        matches = {path: re.fullmatch(pattern, path.name) for path in parent.glob("*")}
        indices = {path: int(match[1]) for path, match in matches.items() if match}
        return sorted((path for path in indices if indices[path] >= first_index), key=indices.__getitem__, reverse=True)

    tasks = find_paths(root, _TASK_PATTERN)
    exemplars = find_paths(root / EXEMPLARS_DIRECTORY_NAME, _TASK_PATTERN)
    _check_saved_files(tasks, exemplars)
    training_directories = find_paths(directory.get_training_directory(0).parent, _TASK_PATTERN)
    paths = [
        *(path for parent in training_directories for path in sorted(parent.glob("checkpoint-*"))),
        *tasks,
        *exemplars,
        *find_paths(root / HASHES_DIRECTORY_NAME, rf"{_TASK_PATTERN}\.safetensors"),
        *find_paths(directory.get_label_issues_path(0).parent, rf"{_TASK_PATTERN}\.json"),
        *find_paths(GRADIENTS.get_path(root, 0).parent, rf"(?:{GRADIENTS.kind}|{FLATNESS.kind})-(\d+)\.json"),
    ]
    if paths or not first_index:
        paths += root.glob(RESULTS_NAME)
    _check_inputs(paths, inputs)
    return paths


def _check_saved_files(tasks: Sequence[Path], exemplars: Sequence[Path]) -> None:
    """A file of the user cannot stay in these directories either, since the new run creates them anew."""
    saved_names = {*MODEL_FILES, RULE_STATE_NAME}
    saved_names |= {name for method in METHODS.values() for name in (*method.files, *method.image_files)}
    for path in (*tasks, *exemplars):
        is_task = path in tasks
        if path.is_symlink() or not path.is_dir() or (is_task and not (path / LEARNER_NAME).is_file()):
            raise InputError(f"overwrite_output_dir would delete {path}, which no run wrote. {_FIX}")
        if is_task:  # Its method may not be registered now.
            saved_names |= TaskManifest.read(path / LEARNER_NAME).checksums.keys()
        for entry in sorted(path.iterdir()):
            if entry.name not in saved_names:
                raise InputError(f"overwrite_output_dir would delete {entry}, which no run wrote. {_FIX}")


def _check_inputs(paths: Sequence[Path], inputs: Iterable[object]) -> None:
    resolved_paths = [path.resolve() for path in paths]
    for source in inputs:
        if isinstance(source, str | os.PathLike):
            resolved_source = Path(source).expanduser().resolve()
            if any(map(resolved_source.is_relative_to, resolved_paths)):
                raise InputError(f"overwrite_output_dir would delete {source}, which this run reads. {_FIX}")
