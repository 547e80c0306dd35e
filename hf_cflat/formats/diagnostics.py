"""The files in a run's `diagnostics` directory: one of each kind for each measured task."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from tempfile import TemporaryFile
from typing import Any, Generic, Self

from pydantic import Field, model_validator

from hf_cflat.atomic import wrap_save_errors
from hf_cflat.errors import wrap_errors
from hf_cflat.formats.base import (
    Count,
    FormatVersion,
    ModelT,
    NonNegative,
    Number,
    StoredModel,
    parse_model,
    validate_length,
)
from hf_cflat.serialization import write_json

VECTORS = ("g", "g_0", "g_vs", "g_vf")
_DIRECTORY_NAME = "diagnostics"


class VectorDrift(StoredModel):
    """One gradient vector, compared with its value one interval earlier.

    Args:
        norm: Its Euclidean norm.
        distance: Its distance to the earlier value, if there is one.
        cosine: Its cosine to the earlier value, if both are non-zero.
    """

    norm: NonNegative
    distance: NonNegative | None = None
    cosine: Number | None = None


class GradientRecord(StoredModel):
    """The measurement at one step.

    Args:
        step: The optimizer step within the task.
        g: The gradient.
        g_0: The gradient at the proxy point.
        g_vs: The direction-invariant component of the sharpness gradient.
        g_vf: The direction-invariant component of the flatness gradient.
    """

    step: Count
    g: VectorDrift
    g_0: VectorDrift
    g_vs: VectorDrift
    g_vf: VectorDrift


class GradientsFile(StoredModel):
    """The content of `gradients-N.json`.

    Args:
        format_version: The file's format version.
        interval: The number of steps between measurements.
        records: The measurements, in step order.
    """

    format_version: FormatVersion
    interval: Count
    records: list[GradientRecord]


class LossSlice(StoredModel):
    """The loss on a square grid that two directions in weight space span.

    Args:
        offsets: The grid's coordinates along each direction, in increasing order.
        losses: The loss at each grid point, or None where it is not finite.
    """

    offsets: list[Number] = Field(min_length=2)
    losses: list[list[Number | None]]

    @model_validator(mode="after")
    def _validate_grid(self) -> Self:
        if any(left >= right for left, right in pairwise(self.offsets)):
            raise ValueError("offsets is not strictly increasing")
        validate_length("losses", self.losses, len(self.offsets))
        for index, row in enumerate(self.losses):
            validate_length(f"losses[{index}]", row, len(self.offsets))
        return self


class FlatnessFile(StoredModel):
    """The keys of `flatness-N.json` that a report shows.

    Args:
        format_version: The file's format version.
        num_images: The size of the sample.
        num_weights: The number of measured parameters.
        rho: The radius of the sharpness measurement.
        loss: The loss at the saved weights.
        sharpness: The largest increase of the loss found within `rho`.
        trace: The estimate of the Hessian's trace.
        trace_standard_error: That estimate's standard error.
        top_eigenvalue: The Hessian's largest eigenvalue, or None if the iteration did not converge.
        slice: The loss landscape around the saved weights.
    """

    format_version: FormatVersion
    num_images: Count
    num_weights: Count
    rho: Number
    loss: Number
    sharpness: Number
    trace: Number
    trace_standard_error: NonNegative
    top_eigenvalue: Number | None = None
    slice: LossSlice


@dataclass(frozen=True)
class DiagnosticFiles(Generic[ModelT]):
    """Reads and writes the diagnostics files of one kind.

    Args:
        kind: The prefix of the files' names.
        schema: The model that validates their content.
    """

    kind: str
    schema: type[ModelT]

    def get_path(self, run_dir: str | Path, task_index: int) -> Path:
        """Return the path of a task's file.

        Args:
            run_dir: The run's output directory.
            task_index: The task's index.
        """
        return Path(run_dir, _DIRECTORY_NAME, f"{self.kind}-{task_index}.json")

    def read(self, run_dir: str | Path, task_index: int) -> dict[str, Any] | None:
        """Return the validated JSON of a task's file, or None if there is no such file.

        Args:
            run_dir: The run's output directory.
            task_index: The task's index.

        Raises:
            InputError: If the file is unreadable or invalid.
        """
        path, fix = self.get_path(run_dir, task_index), "Restore or remove the file. The run does not need it."
        with wrap_errors(f"Cannot read {path}", fix, OSError, ValueError, RecursionError):
            if not path.exists():
                return None
            content = json.loads(path.read_bytes())
            parse_model(self.schema, content)
        return content

    def load_all(self, run_dir: str | Path, task_count: int) -> dict[int, ModelT]:
        """Return the files that exist as instances of `schema`, by task index.

        Args:
            run_dir: The run's output directory.
            task_count: The number of finished tasks. Files of later tasks are ignored.
        """
        contents = {index: self.read(run_dir, index) for index in range(task_count)}
        return {index: self.schema.model_validate(content) for index, content in contents.items() if content}

    def prepare(self, run_dir: str | Path) -> None:
        """Create the directory and verify that it is writable, before a long measurement.

        Args:
            run_dir: The run's output directory.
        """
        directory = Path(run_dir, _DIRECTORY_NAME)
        with wrap_errors(f"Cannot write to {directory}", "Choose another output_dir.", OSError):
            directory.mkdir(parents=True, exist_ok=True)
            TemporaryFile(dir=directory).close()

    def write(self, run_dir: str | Path, task_index: int, content: Mapping[str, Any]) -> Path:
        """Write a task's file atomically, and return its path.

        Args:
            run_dir: The run's output directory.
            task_index: The task's index.
            content: The JSON content, without `format_version`.
        """
        path = self.get_path(run_dir, task_index)
        with wrap_save_errors(path):
            path.parent.mkdir(parents=True, exist_ok=True)
        write_json(path, content)
        return path


GRADIENTS = DiagnosticFiles("gradients", GradientsFile)
FLATNESS = DiagnosticFiles("flatness", FlatnessFile)
