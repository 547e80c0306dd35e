"""`hf-cflat flatness`."""

import json
import logging
from collections.abc import Sequence
from copy import copy
from dataclasses import fields, make_dataclass
from pathlib import Path

from hf_cflat.cli.settings import load_learner, parse_saved_task_settings
from hf_cflat.continual import ContinualConfig
from hf_cflat.continual.flatness import TaskFlatnessConfig
from hf_cflat.continual.run_directory import RunDirectory
from hf_cflat.errors import InputError
from hf_cflat.formats.diagnostics import FLATNESS
from hf_cflat.formats.results import LEARNER_NAME, RESULTS_NAME
from hf_cflat.settings.reader import Settings

logger = logging.getLogger("hf_cflat")

# rho and seed are flags of ContinualConfig, and default to the saved task's values.
_OWN_FIELDS = [field for field in fields(TaskFlatnessConfig) if field.name not in ContinualConfig.__dataclass_fields__]
_FlatnessFlags = make_dataclass("FlatnessFlags", [(field.name, field.type, copy(field)) for field in _OWN_FIELDS])


def run_command(argv: Sequence[str]) -> None:
    """Print a saved task's flatness metrics as JSON, and save them in its run directory.

    Args:
        argv: The arguments after `flatness`.
    """
    settings = parse_saved_task_settings("flatness", argv, config_classes=[_FlatnessFlags])
    flatness_settings = {field.name: settings.pop(field.name) for field in _OWN_FIELDS if field.name in settings}
    TaskFlatnessConfig(**flatness_settings)  # Rejects an invalid value before the model loads.
    learner = load_learner(settings)
    task_index = len(learner.history) - 1
    run_directory = _find_run_directory(settings, task_index)
    if run_directory:
        FLATNESS.prepare(run_directory)
    metrics = learner.flatness(**flatness_settings)
    print(json.dumps(metrics, indent=2))  # First, in case the write fails.
    if run_directory:
        logger.info(f"Saved {FLATNESS.write(run_directory, task_index, metrics)}.")
    else:
        logger.info("The task is not in a run directory, so nothing was saved. To save the metrics, give --output_dir.")


def _find_run_directory(settings: Settings, task_index: int) -> Path | None:
    if settings.get("output_dir"):
        output_directory = Path(settings["output_dir"]).expanduser().resolve()
        if any((path / LEARNER_NAME).is_file() for path in (output_directory, *output_directory.parents)):
            raise InputError(
                f"output_dir={settings['output_dir']} is in a task directory, which must not change. "
                "Give the run directory."
            )
        return output_directory
    task_directory = Path(settings["model_name_or_path"]).expanduser().resolve()
    parent = task_directory.parent
    is_in_run = (
        task_directory == RunDirectory(parent).get_task_directory(task_index) and (parent / RESULTS_NAME).is_file()
    )
    return parent if is_in_run else None
