"""The schemas of learner.json, which describes a saved task, and of run.json, which identifies a run."""

import hashlib
import json
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Self

from pydantic import Field, JsonValue

from hf_cflat.errors import wrap_errors
from hf_cflat.formats.base import ModelT, StoredModel, parse_model
from hf_cflat.formats.migrations import JsonObject, migrate_run_manifest, migrate_task_manifest
from hf_cflat.formats.results import OPTIONAL_RECORD_KEYS, TaskRecord
from hf_cflat.serialization import read_versioned_json

RUN_NAME = "run.json"

Settings = dict[str, JsonValue]
"""Values of `ContinualConfig`'s fields, by name."""

# Digests are stored, so these keys and their order must never change.
_DIGEST_KEYS = (
    *("class_names", "rates", "scores", "counts", "timed_samples", "timed_seconds"),
    *("domain", "dataset", "exemplar_accuracy"),
)


class TaskManifest(StoredModel):
    """The content of learner.json.

    Args:
        settings: The settings that later tasks inherit.
        history: One record for each task so far.
        checksums: The SHA-256 of the task's files, by name. Files that users edit have none.
    """

    settings: Settings
    history: list[TaskRecord] = Field(min_length=1)
    checksums: dict[str, str]

    @classmethod
    def read(cls, path: Path) -> Self:
        """Read a file of any format version.

        Args:
            path: The learner.json to read.
        """
        return _read_manifest(cls, path, migrate_task_manifest)


class RunManifest(StoredModel):
    """The content of run.json: everything that determines a run's result.

    Args:
        settings: The resolved settings that affect the result.
        unset_settings: The names of those that the user did not give. A resumed run takes them from `settings`.
        world_size: The number of ranks with which the run began.
        start: The digest of the task that the run continues, or None if it starts from a base model.
        data: The digest of the images and labels, or None before they have been read.
    """

    settings: Settings
    unset_settings: list[str]
    world_size: int
    start: str | None
    data: str | None

    @classmethod
    def read(cls, path: Path) -> Self:
        """Read a file of any format version.

        Args:
            path: The run.json to read.
        """
        return _read_manifest(cls, path, migrate_run_manifest)


def _read_manifest(model_class: type[ModelT], path: Path, migrate: Callable[[JsonObject, int], JsonObject]) -> ModelT:
    content, version = read_versioned_json(path)
    with wrap_errors(f"Cannot read {path}", "Restore the file.", ValueError, LookupError, TypeError):
        return parse_model(model_class, migrate(content, version))


def compute_history_digest(history: Sequence[TaskRecord]) -> str:
    """Return the digest that identifies a task, wherever it is stored and whichever release saved it.

    Args:
        history: The records of the task and of all tasks before it.
    """
    entries = [record.model_dump(mode="json") for record in history]
    content = [{key: entry[key] for key in (*_DIGEST_KEYS, *OPTIONAL_RECORD_KEYS) if key in entry} for entry in entries]
    return hashlib.sha256(json.dumps(content).encode()).hexdigest()
