"""What a learner holds between tasks, and how it is loaded from and saved to a task directory."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from tempfile import TemporaryDirectory

from torch import Tensor
from transformers.utils import CONFIG_NAME, IMAGE_PROCESSOR_NAME, SAFE_WEIGHTS_NAME

from hf_cflat.atomic import create_directory_atomically
from hf_cflat.continual.config import ContinualConfig
from hf_cflat.continual.saved_task import MODEL_FILES, SavedTask, serialize_learner
from hf_cflat.errors import wrap_errors
from hf_cflat.formats.results import LEARNER_NAME, TaskRecord
from hf_cflat.methods import METHODS, Method
from hf_cflat.models import Backbone, Classifier, Preprocessing, load_classifier
from hf_cflat.serialization import RULE_STATE_NAME, compute_checksum, read_tensors, write_tensors

_EDITABLE_FILES = (CONFIG_NAME, IMAGE_PROCESSOR_NAME)
"""Users and git edit these text files, so they have no checksum."""


@dataclass
class LearnerState:
    """A learner after its latest task.

    Args:
        method: The method, which holds the model.
        history: One record for each finished task.
        rule_state: The update rule's state at the end of the latest task.
    """

    method: Method
    history: list[TaskRecord] = field(default_factory=list)
    rule_state: dict[str, Tensor] = field(default_factory=dict)


def load_state(args: ContinualConfig, task: SavedTask | None) -> LearnerState:
    """Load a learner's state onto `args.device`.

    Args:
        args: The resolved settings.
        task: The task to load, or None for the base model with no classes.
    """

    def build(backbone: Backbone, preprocessing: Preprocessing) -> Classifier:
        if args.device.type == "cpu":  # Before a method copies or splits the backbone.
            backbone.tune_for_cpu()
        return args.build(backbone, preprocessing)

    model = task.load_model(build) if task else load_classifier(args.model_name_or_path, args, build, args.seed)
    method = METHODS[args.method](model.to(args.device), args)
    if task is None:
        return LearnerState(method)
    # A task that was shared without its exemplars can still predict.
    absent = {name for name in method.image_files if not task.get_file_path(name).exists()}
    task.verify(set(task.list_files(with_images=True)) - absent - set(MODEL_FILES))
    with _collect_method_files(task) as directory:
        method.load(directory)
    return LearnerState(method, list(task.history), read_tensors(task.directory / RULE_STATE_NAME))


def save_state(
    state: LearnerState,
    args: ContinualConfig,
    directory: Path,
    include_exemplars: bool = False,
    exemplars_directory: Path | None = None,
) -> None:
    """Write a task directory atomically.

    Args:
        state: The state to save.
        args: The settings with which it was learned.
        directory: The task directory, which must be empty or absent.
        include_exemplars: Whether the files that hold training images stay in the task directory.
        exemplars_directory: Where those files go otherwise. With None, they are not saved.
    """
    with create_directory_atomically(directory) as staging:
        state.method.model.save(staging)
        state.method.save(staging)
        write_tensors(staging / RULE_STATE_NAME, state.rule_state)
        paths = sorted(path for path in staging.iterdir() if path.is_file() and path.name not in _EDITABLE_FILES)
        checksums = {path.name: compute_checksum(path) for path in paths}
        # A bf16 that was resolved describes this machine, not the next one.
        settings = args.to_dict() | {"bf16": args.get_given_settings().get("bf16")}
        (staging / LEARNER_NAME).write_bytes(serialize_learner(settings, state.history, checksums))
        image_paths = [path for path in paths if path.name in state.method.image_files and not include_exemplars]
        if image_paths and exemplars_directory:
            # Before the task appears. A kill in between leaves exemplars that the next attempt replaces.
            shutil.rmtree(exemplars_directory, ignore_errors=True)
            with create_directory_atomically(exemplars_directory) as exemplars_staging:
                for path in image_paths:
                    shutil.move(path, exemplars_staging)
        for path in image_paths:
            path.unlink(missing_ok=True)


@contextmanager
def _collect_method_files(task: SavedTask) -> Iterator[Path]:
    """Yield one directory with all that `Method.save` wrote, including exemplars that are kept in the run."""
    paths = map(task.get_file_path, task.method.image_files)
    external_paths = [path for path in paths if path.parent != task.directory and path.exists()]
    if not external_paths:
        yield task.directory
        return
    with TemporaryDirectory() as directory:
        with wrap_errors(f"Cannot copy {task.directory} to {directory}", "Set TMPDIR to a disk with room.", OSError):
            unused = shutil.ignore_patterns(SAFE_WEIGHTS_NAME, RULE_STATE_NAME, ".*")
            shutil.copytree(task.directory, Path(directory, "task"), ignore=unused, copy_function=shutil.copyfile)
            Path(directory, "task").chmod(0o700)  # copytree copies the mode of a read-only directory.
            for path in external_paths:
                shutil.copyfile(path, Path(directory, "task", path.name))
        yield Path(directory, "task")
