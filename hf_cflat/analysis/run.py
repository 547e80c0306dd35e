"""A named run: its results and its diagnostics."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Self

from hf_cflat.errors import wrap_errors
from hf_cflat.formats.diagnostics import FLATNESS, GRADIENTS, FlatnessFile, GradientsFile
from hf_cflat.formats.results import RESULTS_NAME, Results, TaskSummary

_FIX = f"Pass a run's output directory, or the {RESULTS_NAME} that hf-cflat wrote in it."


class Run:
    """The results of one run, under the name that plots and reports show.

    Args:
        name: The run's name.
        results: The content of results.json, as `ContinualLearner.train` returns it, or a `Results`.
        source: The location that an error message names, in place of `name`.

    Attributes:
        gradients: The gradient diagnostics, by task index.
        flatness: The flatness measurements, by task index.

    Raises:
        InputError: If `results` is invalid.
    """

    def __init__(self, name: str, results: Results | Mapping[str, Any], *, source: str | Path | None = None) -> None:
        self.name = name
        with wrap_errors(f"Cannot use {source or name} as a run's results", _FIX, ValueError):
            self.results = Results.from_dict(results)
        self.gradients: dict[int, GradientsFile] = {}
        self.flatness: dict[int, FlatnessFile] = {}

    @classmethod
    def load(cls, path: str | Path) -> Self:
        """Read a run. It is named after its directory, or after its file if that is not results.json.

        Args:
            path: A run's output directory, or its results.json.

        Raises:
            InputError: If the results or the diagnostics are unreadable or invalid.
        """
        with wrap_errors(f"Cannot read {path}", _FIX, OSError):
            file = get_results_path(path)
        with wrap_errors(f"Cannot read {file}", _FIX, OSError, ValueError, RecursionError):
            content = json.loads(file.read_bytes())
        if file.name != RESULTS_NAME:  # The diagnostics beside a renamed file may belong to another run.
            return cls(file.stem, content, source=file)
        run = cls(file.parent.resolve().name, content, source=file)
        gradients = GRADIENTS.load_all(file.parent, len(run.tasks))
        run.gradients = {index: task_gradients for index, task_gradients in gradients.items() if task_gradients.records}
        run.flatness = FLATNESS.load_all(file.parent, len(run.tasks))
        return run

    @property
    def tasks(self) -> list[TaskSummary]:
        """The finished tasks."""
        return self.results.tasks

    @property
    def has_training_steps(self) -> bool:
        """Whether any task took an optimizer step."""
        return any(task.steps for task in self.tasks)

    @property
    def has_domains(self) -> bool:
        """Whether any task has a domain."""
        return any(task.domain is not None for task in self.tasks)

    @property
    def has_unmeasured_accuracies(self) -> bool:
        """Whether any overall or per-task accuracy is None."""
        return any(None in row for row in (self.results.accuracies, *self.results.accuracy_matrix))


def get_results_path(path: str | Path) -> Path:
    """Return the results file that `path` denotes.

    Args:
        path: A run's output directory, or a file.
    """
    return Path(path, RESULTS_NAME) if Path(path).is_dir() else Path(path)
