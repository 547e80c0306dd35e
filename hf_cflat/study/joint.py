"""The joint-training baseline: fine-tuning on the classes and images of all tasks at once."""

from collections.abc import Iterable, Sequence
from dataclasses import fields
from itertools import combinations

from hf_cflat.data import DataConfig, TaskSplitConfig
from hf_cflat.errors import InputError
from hf_cflat.models import PreprocessingConfig
from hf_cflat.settings.entries import Entry
from hf_cflat.settings.reader import Settings
from hf_cflat.study.cell import Cell
from hf_cflat.study.results import CellId, Labels

TUNING_VALIDATION_FRACTION = 0.2

# The model and the images. A joint baseline has those of the cells that are compared with it.
_WORKLOAD_SETTINGS = {"model_name_or_path"} | {
    field.name for config_class in (DataConfig, TaskSplitConfig, PreprocessingConfig) for field in fields(config_class)
}
# The study's shared settings that describe a continual method or one task's length. The baseline inherits all others.
_CONTINUAL_SETTINGS = {
    *("method_options", "memory_size", "memory_per_class", "lora_rank"),
    *("first_task", "rule_from_task", "planned_tasks", "max_steps"),
}
_JOINT_DEFAULTS = {"method": "finetune", "rule": "none"}


def validate_joint_entries(entries: Iterable[Entry]) -> None:
    """Reject a setting that would give the baseline another model or other images than the cells.

    Args:
        entries: The entries under the study's `joint` key.
    """
    for entry in entries:
        if entry.name in _WORKLOAD_SETTINGS:
            raise InputError(
                f"{entry.location}: The joint baseline takes {entry.name} from the cells. "
                "Set it under the study's settings."
            )


def find_workload_axes(cells: Sequence[Cell]) -> list[str]:
    """Return the axes that change the model or the images. Each combination of their labels needs its own baseline.

    Args:
        cells: All cells of the grid.
    """
    workload_axes = set()
    for first, second in combinations(cells, 2):
        differing_axes = [axis for axis, label in first.id.labels.items() if second.id.labels[axis] != label]
        if len(differing_axes) == 1 and _get_workload(first) != _get_workload(second):
            workload_axes.update(differing_axes)
    return [axis for axis in cells[0].id.labels if axis in workload_axes]


def build_joint_cells(
    cells: Sequence[Cell],
    workload_axes: Sequence[str],
    shared_settings: Settings,
    candidates: Sequence[tuple[Labels, Settings]],
) -> list[Cell]:
    """Return a cell for each workload and candidate, and its tuning cell if there are several candidates.

    Args:
        cells: All cells of the grid.
        workload_axes: The result of `find_workload_axes`.
        shared_settings: The study's shared settings and the flags.
        candidates: The labels and the settings of each combination of the baseline's own grid.
    """
    inherited = {name: value for name, value in shared_settings.items() if name not in _CONTINUAL_SETTINGS}
    cells_by_workload = {tuple(cell.id.labels[axis] for axis in workload_axes): cell for cell in cells}
    joint_cells = []
    for workload_labels, cell in cells_by_workload.items():
        labels = dict(zip(workload_axes, workload_labels, strict=True))
        for candidate_labels, candidate_settings in candidates:
            merged = inherited | _JOINT_DEFAULTS | candidate_settings
            settings = {name: value for name, value in merged.items() if name not in _WORKLOAD_SETTINGS}
            settings |= _get_workload(cell) | {"merge_tasks": True}
            joint_cells.append(Cell.build(CellId(labels=labels, joint=candidate_labels), settings))
            if len(candidates) > 1:
                holdout = {} if cell.scored_on == "validation" else {"validation_fraction": TUNING_VALIDATION_FRACTION}
                tuning_id = CellId(labels=labels, joint=candidate_labels, tuning=True)
                joint_cells.append(Cell.build(tuning_id, settings | holdout))
    return joint_cells


def _get_workload(cell: Cell) -> Settings:
    return {name: value for name, value in cell.settings.items() if name in _WORKLOAD_SETTINGS}
