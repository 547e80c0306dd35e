"""Expansion of a study's grid into cells with validated settings. Nothing here writes a file."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass

from hf_cflat.errors import InputError, add_error_context
from hf_cflat.settings.entries import Bundle, Entry, sort_first_task_last
from hf_cflat.settings.reader import Settings, SettingsReader
from hf_cflat.study.cell import Cell
from hf_cflat.study.config import Grid, JointConfig, PublishedConfig, StudyConfig
from hf_cflat.study.joint import build_joint_cells, find_workload_axes, validate_joint_entries
from hf_cflat.study.reproduction import find_deviations
from hf_cflat.study.results import (
    CellId,
    JointRecord,
    Labels,
    PublishedFigure,
    PublishedRecord,
    StudyRecord,
    check_baseline,
    list_label_combinations,
)

# The settings that the study sets for each run, each with the fix for a user who sets it.
_RESERVED_SETTINGS = {
    "seed": "List the seeds under `seeds`.",
    "output_dir": "Give the study's as --output_dir.",
    "overwrite_output_dir": "To repeat the study, choose another --output_dir.",
}


@dataclass(frozen=True)
class StudyPlan:
    """All that a study may train.

    Args:
        header: The study's record, without runs.
        cells: The cells of the grid, then the joint baseline's tuning cells and candidates.
        keep_models: Whether a finished run keeps its task directories.
    """

    header: StudyRecord
    cells: list[Cell]
    keep_models: bool


def plan_study(config: StudyConfig, reader: SettingsReader, flags: Settings) -> StudyPlan:
    """Return the cells of a study, or raise `InputError` for the first invalid one.

    Args:
        config: The study's file.
        reader: The parser of the settings.
        flags: The settings from the command line.
    """
    _check_reserved_settings(config, flags)
    _check_flags_take_effect(config.grid, flags)
    axes = _list_labels(config.grid)
    with add_error_context(str(config.path)):
        check_baseline(config.baseline, axes)
    cells: list[Cell] = []
    for labels in list_label_combinations(axes):
        cell_id = CellId(labels=labels)
        settings = _merge_cell_settings(config.settings, _select_bundles(config.grid, labels), reader, flags)
        with add_error_context(f"{config.path}, cell {cell_id}"):
            cell = Cell.build(cell_id, settings)
            _check_against_other_cells(cell, cells)
        cells.append(cell)

    joint_record = None
    if config.joint:
        joint_record = JointRecord(axes=find_workload_axes(cells), grid=_list_labels(config.joint.grid))
        shared_settings = _merge_cell_settings(config.settings, {}, reader, flags)
        candidates = _merge_joint_candidates(config.joint, reader)
        with add_error_context(f"{config.path}, joint"):
            cells += build_joint_cells(cells, joint_record.axes, shared_settings, candidates)
    header = StudyRecord(
        axes=axes,
        baseline=config.baseline,
        seeds=config.seeds,
        scored_on=cells[0].scored_on,
        joint=joint_record,
        published=_build_published_record(config, config.published, cells, reader) if config.published else None,
        runs=[],
    )
    return StudyPlan(header, cells, config.keep_models)


def _build_published_record(
    config: StudyConfig, published: PublishedConfig, cells: Iterable[Cell], reader: SettingsReader
) -> PublishedRecord:
    """Compare each published cell with its recipe, which excludes the study's own settings and the flags."""
    cells_by_key = {cell.id.key: cell for cell in cells}
    figures = []
    for labels, metrics in published.figures:
        cell = cells_by_key[CellId(labels=labels).key]
        bundles = _select_bundles(config.grid, cell.id.labels)
        recipe = _merge_cell_settings(Bundle(config.settings.inherited, []), bundles, reader, {})
        with add_error_context(f"{config.path}, cell {cell.id}"):
            deviations = find_deviations(cell, recipe, config.seeds, published.dataset_size)
        figures.append(PublishedFigure(labels=cell.id.labels, metrics=metrics, deviations=deviations))
    return PublishedRecord(source=published.source, figures=figures)


def _merge_cell_settings(
    shared: Bundle, bundles: dict[str, Bundle], reader: SettingsReader, flags: Settings
) -> Settings:
    """Merge, from the lowest precedence: shared recipes, the axes' recipes, shared settings, flags, the axes."""
    _check_axis_conflicts(bundles, {*flags, *_RESERVED_SETTINGS, *(entry.name for entry in shared.own)})
    inherited = [entry for bundle in (shared, *bundles.values()) for entry in bundle.inherited]
    own = sort_first_task_last(entry for bundle in bundles.values() for entry in bundle.own)
    settings = reader.merge_entries([*inherited, *shared.own], flags, own)
    return {name: value for name, value in settings.items() if name not in _RESERVED_SETTINGS}


def _merge_joint_candidates(joint: JointConfig, reader: SettingsReader) -> list[tuple[Labels, Settings]]:
    validate_joint_entries(entry for bundle in _list_bundles(joint.settings, joint.grid) for entry in bundle.own)
    return [
        (labels, _merge_cell_settings(joint.settings, _select_bundles(joint.grid, labels), reader, {}))
        for labels in list_label_combinations(_list_labels(joint.grid))
    ]


def _list_labels(grid: Grid) -> dict[str, list[str]]:
    return {axis: list(bundles) for axis, bundles in grid.items()}


def _list_bundles(shared: Bundle, grid: Grid) -> list[Bundle]:
    return [shared, *(bundle for bundles in grid.values() for bundle in bundles.values())]


def _select_bundles(grid: Grid, labels: Labels) -> dict[str, Bundle]:
    return {axis: grid[axis][label] for axis, label in labels.items()}


def _check_against_other_cells(cell: Cell, other_cells: Iterable[Cell]) -> None:
    for other in other_cells:
        if other.settings == cell.settings:
            raise InputError(f"It has the same settings as {other.id}. Keep one.")
        if other.scored_on != cell.scored_on:
            raise InputError("Some cells score on validation data, and some on test data. Make two studies.")


def _check_axis_conflicts(bundles: dict[str, Bundle], overridden_names: Collection[str]) -> None:
    """Reject a setting that two axes set. Their recipes may both set it, if they agree or it is overridden."""
    overridden_names = {*overridden_names, *(entry.name for bundle in bundles.values() for entry in bundle.own)}
    first_setters: dict[str, tuple[str, Entry]] = {}
    for axis, bundle in bundles.items():
        inherited = {entry.name: entry for entry in bundle.inherited if entry.name not in overridden_names}
        for entry in (*inherited.values(), *bundle.own):
            first_axis, first_entry = first_setters.setdefault(entry.name, (axis, entry))
            if first_axis != axis and (entry.name in overridden_names or first_entry.flags != entry.flags):
                raise InputError(f"{entry.location}: The axes {first_axis} and {axis} both set {entry.name}. Keep one.")


def _check_reserved_settings(config: StudyConfig, flags: Settings) -> None:
    bundles = _list_bundles(config.settings, config.grid)
    if config.joint:
        bundles += _list_bundles(config.joint.settings, config.joint.grid)
    locations = dict.fromkeys(flags, "The flags")
    locations |= {entry.name: entry.location for bundle in bundles for entry in bundle.own}
    for name, fix in _RESERVED_SETTINGS.items():
        if name in locations:
            raise InputError(f"{locations[name]}: A study sets each run's {name}. {fix}")


def _check_flags_take_effect(grid: Grid, flags: Settings) -> None:
    for axis, bundles in grid.items():
        always_set = set.intersection(*({entry.name for entry in bundle.own} for bundle in bundles.values()))
        ignored_flags = always_set.intersection(flags) - {"method_options"}  # Options merge by key.
        if ignored_flags:
            raise InputError(
                f"--{min(ignored_flags)} would change nothing, since the axis {axis} sets it. Edit the grid."
            )
