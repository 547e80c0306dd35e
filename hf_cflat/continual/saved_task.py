"""Reading task directories, on disk or on the Hub. They may be untrusted, so only inheritable settings are used."""

import json
import os
import re
import shlex
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NoReturn, Self

from huggingface_hub import snapshot_download
from transformers.utils import CONFIG_NAME, IMAGE_PROCESSOR_NAME, SAFE_WEIGHTS_NAME

from hf_cflat.continual.config import ContinualConfig
from hf_cflat.continual.setting_scopes import Scope, select_settings
from hf_cflat.errors import InputError, wrap_errors
from hf_cflat.formats.edits import list_classes_by_task, trace_classes
from hf_cflat.formats.manifests import TaskManifest, compute_history_digest
from hf_cflat.formats.results import LEARNER_NAME, TaskRecord
from hf_cflat.methods import METHODS, Method, MethodConfig
from hf_cflat.methods.settings import read_options
from hf_cflat.models import Classifier, load_saved_classifier, scratch
from hf_cflat.models.loading import ClassifierFactory
from hf_cflat.serialization import RULE_STATE_NAME, compute_checksum, serialize_json

MODEL_FILES = (LEARNER_NAME, CONFIG_NAME, SAFE_WEIGHTS_NAME, IMAGE_PROCESSOR_NAME)
"""The files that prediction needs."""
EXEMPLARS_DIRECTORY_NAME = "exemplars"
LOCAL_SOURCE = "a local checkpoint"


class ForeignCheckpointError(InputError):
    """A task was expected, and the source may be a model that hf-cflat did not train."""


@dataclass(frozen=True)
class SavedTask:
    """A task directory, and the content of its learner.json.

    Args:
        directory: The task directory.
        settings: The settings that later tasks inherit.
        history: One record for each task up to this one.
        checksums: The SHA-256 of the task's files, by name.
    """

    directory: Path
    settings: dict[str, Any]
    history: list[TaskRecord]
    checksums: dict[str, str] = field(default_factory=dict)

    @classmethod
    def read(cls, directory: Path) -> Self:
        """Read a task on disk.

        Args:
            directory: The task directory.
        """
        path = directory / LEARNER_NAME
        if not path.is_file():
            is_foreign = (directory / CONFIG_NAME).is_file() and not (directory / RULE_STATE_NAME).exists()
            error_type = ForeignCheckpointError if is_foreign else InputError
            raise error_type(f"{directory} has no {LEARNER_NAME}. Give a task directory, such as OUTPUT_DIR/task-0.")
        manifest = TaskManifest.read(path)
        if not all(isinstance(manifest.settings.get(name), str) for name in ("method", "model_name_or_path")):
            raise InputError(f"Cannot read {path}: its settings lack method or model_name_or_path. Restore the file.")
        method = manifest.settings["method"]
        if method not in METHODS:
            raise InputError(f"This task was learned by method={method!r}. Import it first, or give --method_file.")
        task = cls(directory, filter_portable_settings(manifest.settings), manifest.history, manifest.checksums)
        # A user's method may have a name that a built-in one has taken since.
        file_names = {name for name in task.checksums if Path(name).name == name}
        unknown_names = file_names.difference(task.list_files(with_images=True))
        if unknown_names and task.method.__module__.startswith("hf_cflat."):
            raise InputError(
                f"This task has {min(unknown_names)}, so it was not learned by the built-in method={method!r}. "
                "Import its own method first, or give --method_file."
            )
        return task

    @classmethod
    def open(cls, source: str | os.PathLike[str], file_names: Sequence[str] | None = None, **hub_options: Any) -> Self:
        """Read a task on disk, or download one.

        Args:
            source: A task directory or a Hub id.
            file_names: The files to download, if the repo has them. Default: all of the task's.
            hub_options: Passed to `snapshot_download`, such as `revision` or `token`.
        """
        if Path(source).expanduser().exists():
            if hub_options.get("revision"):
                raise InputError(f"revision applies to a Hub id, and {source} is a local path. Omit it.")
            return cls.read(Path(source).expanduser().absolute())

        def download_files(*names: str) -> Path:
            return Path(snapshot_download(str(source), allow_patterns=list(names), **hub_options))

        fix = "Give a task directory, or the id of a repo that hf-cflat pushed. For a private one, run `hf auth login`."
        with wrap_errors(f"{source} does not exist locally, and cannot be downloaded", fix, Exception):
            directory = download_files(LEARNER_NAME, CONFIG_NAME)
            if not (directory / LEARNER_NAME).is_file():
                raise ForeignCheckpointError(f"The repo {source} has no {LEARNER_NAME}. Start with `hf-cflat learn`.")
            task = cls.read(directory)
            hub_options["revision"] = directory.name  # The commit, in case the branch moves.
            download_files(*file_names or task.list_files(with_images=True))
        return task

    @property
    def method(self) -> type[Method]:
        """The method that learned the task."""
        return METHODS[self.settings["method"]]

    @property
    def index(self) -> int:
        """The task's index, counted from 0."""
        return len(self.history) - 1

    @property
    def class_names(self) -> list[str]:
        """The classes of all tasks up to this one, in the order of the model's labels."""
        return [entry.name for entry in trace_classes(self.history)]

    @property
    def digest(self) -> str:
        """Identifies the task, wherever its directory is."""
        return compute_history_digest(self.history)

    def list_ancestors(self) -> list[Self]:
        """Return the earlier tasks of the history. Only their records are valid, not their files."""
        return [replace(self, history=self.history[:length]) for length in range(1, len(self.history))]

    def list_files(self, with_images: bool) -> tuple[str, ...]:
        """Return the names of the files that may be uploaded.

        Args:
            with_images: Whether to include the files that hold training images.
        """
        return (*MODEL_FILES, RULE_STATE_NAME, *self.method.files, *(self.method.image_files if with_images else ()))

    def get_file_path(self, name: str) -> Path:
        """Return the path of one of the task's files. Exemplars are in the run, unless they were exported.

        Args:
            name: The file's name.
        """
        if name in self.method.image_files and name in self.checksums and not (self.directory / name).exists():
            return get_exemplars_directory(self.directory.resolve()) / name
        return self.directory / name

    def verify(self, names: Iterable[str]) -> None:
        """Raise `InputError` if a file differs from its checksum. Files without a checksum pass.

        Args:
            names: The files to verify.
        """
        fix = "Restore the file, or remove the task's directory to go back to an earlier save."
        for name in sorted(self.checksums.keys() & set(names)):
            path = self.get_file_path(name)
            with wrap_errors(f"Cannot read {path}", fix, OSError):
                if compute_checksum(path) != self.checksums[name]:
                    raise InputError(f"{path} is corrupt: its checksum differs from the one in {LEARNER_NAME}. {fix}")

    def build_config(self, overrides: Mapping[str, Any]) -> ContinualConfig:
        """Return the saved settings with the caller's on top. bf16 stays off if the user turned it off.

        Args:
            overrides: Values given by the caller.

        Raises:
            InputError: One of them would change the saved model.
        """
        bf16 = False if self.settings.get("bf16") is False else None
        # First, since the config would reject the inherited method_options.
        method = METHODS.get(str(overrides.get("method")).lower(), self.method)
        if (method.model_class, method.files) != (self.method.model_class, self.method.files):
            self._reject_change("method")
        args = ContinualConfig(**merge_settings(self.settings | {"bf16": bf16}, overrides))
        for name, value in select_settings(filter_portable_settings(args.to_dict()), Scope.IMMUTABLE).items():
            if value != self.settings.get(name, value):
                self._reject_change(name)
        return args

    def _reject_change(self, name: str) -> NoReturn:
        raise InputError(f"This task was learned with {name}={self.settings[name]!r}, which cannot change. Omit it.")

    def load_model(self, build: ClassifierFactory | None = None) -> Classifier:
        """Verify and load the task's classifier.

        Args:
            build: Builds the method's model around the backbone. By default, it has the task's own method and options.
        """
        self.verify(MODEL_FILES)
        build = build or MethodConfig(self.settings["method"], self.settings.get("method_options")).build
        model = load_saved_classifier(str(self.directory), list_classes_by_task(self.history), build)
        self.check_labels()
        return model

    def check_labels(self) -> None:
        """Raise `InputError` if the class names in a readable config.json differ from those in the history."""
        path, class_names = self.directory / CONFIG_NAME, self.class_names
        with wrap_errors(f"Cannot read the labels in {path}", "Restore the file.", TypeError, AttributeError):
            config = json.loads(path.read_bytes())
            labels = [*(config.get("id2label") or {}).items(), *enumerate(config.get("label_names") or ())]
        name_by_label = {str(label): name for label, name in enumerate(class_names)}
        for label, name in labels:
            expected = name_by_label.get(str(label))
            if name != expected:
                flag = shlex.quote(f"--rename={expected}={name}")
                raise InputError(
                    f"{path} names class {label} {name!r}, but {LEARNER_NAME} has {expected!r}. "
                    f"Restore {expected!r} in {CONFIG_NAME}, and run `hf-cflat edit {flag}`."
                )

    def check_not_failed(self) -> None:
        """Raise `InputError` if the task has exceeded its `max_accuracy_drop`."""
        if self.history[-1].has_failed:
            raise InputError(
                f"Task {self.index} has exceeded its max_accuracy_drop, so it cannot be exported, pushed or continued. "
                "Use the task before it, or learn it again with a higher max_accuracy_drop."
            )


def get_exemplars_directory(task_directory: Path) -> Path:
    """Return where a run keeps a task's training images: outside the task directory, which users share.

    Args:
        task_directory: A task directory in a run.
    """
    return task_directory.parent / EXEMPLARS_DIRECTORY_NAME / task_directory.name


def merge_settings(settings: Mapping[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    """Return `settings` updated with `overrides`.

    Args:
        settings: The settings of a saved task.
        overrides: Values given by the caller. `method_options` is merged by key, and `memory_size` and
            `memory_per_class` replace each other. `num_train_epochs` resets `max_steps`, which would override it.
    """
    merged = dict(settings)
    if overrides.get("memory_size") or overrides.get("memory_per_class"):
        merged.update(memory_size=None, memory_per_class=None)
    if overrides.get("num_train_epochs"):
        merged["max_steps"] = -1
    options = read_options(settings.get("method_options")) | read_options(overrides.get("method_options"))
    return {**merged, **overrides, "method_options": options}


def serialize_learner(
    settings: Mapping[str, Any], history: Sequence[TaskRecord], checksums: Mapping[str, str] | None = None
) -> bytes:
    """Return the content of a learner.json.

    Args:
        settings: The task's settings, of which only the portable ones are stored.
        history: One record for each task up to this one.
        checksums: The SHA-256 of the task's files, by name.
    """
    manifest = TaskManifest(
        settings=filter_portable_settings(settings), history=list(history), checksums=dict(checksums or {})
    )
    return serialize_json(manifest.model_dump(mode="json"))


def filter_portable_settings(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Return the settings that later tasks inherit, without any local path.

    Args:
        settings: Settings by name. Names that are not fields of `ContinualConfig` are dropped.
    """
    known = {name: value for name, value in settings.items() if name in ContinualConfig.__dataclass_fields__}
    portable = select_settings(known, Scope.INHERITED)
    source = portable["model_name_or_path"]
    if not source.startswith(scratch.PREFIX):
        portable["model_name_or_path"] = get_hub_id(source) or LOCAL_SOURCE
    return portable


def get_hub_id(source: str | None) -> str | None:
    """Return `source` if it is a Hub id, and None if it is a local path.

    Args:
        source: The name or path of a model or a dataset.
    """
    return source if source and re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", source) and not Path(source).exists() else None
