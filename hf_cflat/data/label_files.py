"""Selection of the files that label a dataset's images.

Beside class directories, `metadata.csv` and `_classes.csv` always decide. A file that is named after a split, labels or
annotations decides unless it repeats the directories, or identifies few of the images. Any other file that contradicts
the directories is an error.
"""

import logging
import posixpath
import re
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

from hf_cflat.data.config import DataConfig, SettingMismatchError
from hf_cflat.data.files import format_name_sample, get_suffix
from hf_cflat.data.image_index import ImageIndex, detect_directory_split
from hf_cflat.data.split_names import TRAIN, detect_splits, is_generic_name
from hf_cflat.data.table_columns import (
    ROBOFLOW_NAME,
    find_image_columns,
    find_label_columns,
    find_named_image_columns,
    find_split_columns,
    make_column_error,
)
from hf_cflat.data.tables import TABLE_SUFFIXES, Table, read_table
from hf_cflat.errors import InputError

logger = logging.getLogger("hf_cflat")

# These are label files wherever they are, and whatever the directories suggest.
_RESERVED_NAMES = ("metadata.csv", ROBOFLOW_NAME)
# Label Studio names an export project-N-at-DATE.
_CONVENTIONAL_NAME = re.compile(r"label|annotation|metadata|ground.?truth|^project-\d+-at-", re.IGNORECASE)
_OUTPUT_NAME = re.compile(r"submission|prediction", re.IGNORECASE)
_MAX_DIRECTORY_DEPTH = 2
_DIRECTORY_FIX = "To take the classes from the directories instead, set class_directory_depth."


@dataclass(frozen=True)
class LabelFile:
    """A table that lists images.

    Args:
        table: Its cells.
        image_column: The index of the column that references the images.
        directory: Its directory, relative to the dataset's.
        split: The standard split that its name denotes, as in `train.csv`.
    """

    table: Table
    image_column: int
    directory: str
    split: str | None


def read_label_file(path: Path, index: ImageIndex, config: DataConfig, directory: str = "") -> LabelFile:
    """Read one label file.

    Args:
        path: A CSV, TSV or JSON file.
        index: The dataset's images.
        config: The data settings.
        directory: The file's directory, relative to the dataset's.

    Raises:
        SettingMismatchError: No single column references images.
    """

    def is_image(cell: str) -> bool:
        return bool(cell) and bool(index.find_images(cell, directory))

    table = read_table(path, lambda cells: bool(find_named_image_columns(cells, config)), is_image)
    columns = [] if table is None else find_image_columns(table, config, is_image)
    if table is None or not columns:
        raise SettingMismatchError(
            f"{path} has no column {config.image_column_name or 'file_name'}, and lists no image in {index.tree.root}. "
            "Set image_column_name to the column of paths or ids, or image_directory to the images' directory.",
            "image_column_name",
        )
    if len(columns) > 1:
        raise make_column_error(table, "image", "image_column_name")
    if not table.rows:
        raise InputError(f"{path} has only a header. Add a row for each image.")
    return LabelFile(table, columns[0], directory, detect_splits([path.stem]).get(path.stem))


def find_label_files(index: ImageIndex, candidates: dict[str, Path], config: DataConfig) -> list[LabelFile]:
    """Return the files that label a dataset, with those of training images first, or none if directories do.

    Args:
        index: The dataset's images.
        candidates: The result of `list_candidates`, each with the path from which it can be read.
        config: The data settings.
    """
    reserved = {file: path for file, path in candidates.items() if path.name.lower() in _RESERVED_NAMES}
    if reserved:
        return [read_label_file(path, index, config, posixpath.dirname(file)) for file, path in reserved.items()]

    has_class_directories = _has_class_directories(index.tree.images)
    conventional = {file: path for file, path in candidates.items() if _has_conventional_name(path)}
    others = {file: path for file, path in candidates.items() if file not in conventional}
    label_files, errors = _read_candidates(conventional, index, config)
    # A table of class names or licenses lists no images, but an unreadable one may hold the labels.
    for error in errors:
        if not isinstance(error, SettingMismatchError):
            raise InputError(f"{error} {_DIRECTORY_FIX}" if has_class_directories else str(error)) from error
    if not has_class_directories and not any(map(_lists_training_images, label_files)):
        other_label_files, other_errors = _read_candidates(others, index, config)
        label_files += other_label_files
        errors += other_errors
        if errors and not label_files:
            raise errors[0]

    if any(label_file.split == TRAIN for label_file in label_files):
        label_files = [label_file for label_file in label_files if label_file.split]
    label_files.sort(key=_lists_training_images, reverse=True)
    if has_class_directories and not (label_files and _overrides_directories(label_files, index, config)):
        _validate_other_candidates(others, index, config)
        if conventional:
            logger.warning(
                f"The classes are the directories of {index.tree.root}. To take them from "
                f"{format_name_sample(conventional)} instead, give that file as dataset_name."
            )
        return []
    _validate_unique(label_files)
    return label_files


def list_candidates(files: list[str], images: list[str]) -> list[str]:
    """Return the files that may be label files, judged by their paths.

    Args:
        files: The relative paths of the dataset's files other than images.
        images: The relative paths of its images.
    """
    tables = [file for file in files if get_suffix(file) in TABLE_SUFFIXES]
    sidecar_stems = {*images, *(posixpath.splitext(image)[0] for image in images)} if tables else set()
    candidates = []
    for file in tables:
        name = posixpath.basename(file)
        is_sidecar = posixpath.splitext(file)[0] in sidecar_stems
        is_near_root = file.count("/") <= _MAX_DIRECTORY_DEPTH
        if name.lower() in _RESERVED_NAMES or (is_near_root and not is_sidecar and not _OUTPUT_NAME.search(name)):
            candidates.append(file)
    return candidates


def _has_conventional_name(path: Path) -> bool:
    return bool(_CONVENTIONAL_NAME.search(path.stem) or detect_splits([path.stem]))


def _has_class_directories(images: list[str]) -> bool:
    """Return whether at least two directory names could be classes."""
    names = {name for directory in set(map(posixpath.dirname, images)) for name in directory.split("/") if name}
    return sum(not is_generic_name(name) for name in names.difference(detect_splits(names))) > 1


def _read_candidates(
    candidates: dict[str, Path], index: ImageIndex, config: DataConfig
) -> tuple[list[LabelFile], list[InputError]]:
    label_files, errors = [], []
    for file, path in candidates.items():
        try:
            label_files.append(read_label_file(path, index, config, posixpath.dirname(file)))
        except InputError as error:
            errors.append(error)
    return label_files, errors


def _lists_training_images(label_file: LabelFile) -> bool:
    return label_file.split in (None, TRAIN)


def _validate_other_candidates(candidates: dict[str, Path], index: ImageIndex, config: DataConfig) -> None:
    """Raise if a file without a conventional name contradicts the class directories."""
    for label_file in _read_candidates(candidates, index, config)[0]:
        table = label_file.table
        has_labels = bool(find_label_columns(table, config, [label_file.image_column], can_infer=False))
        if has_labels and _overrides_directories([label_file], index, config):
            raise InputError(
                f"{table.path} gives other classes or splits than the directories of {index.tree.root}. "
                f"To use that file, give it as dataset_name. {_DIRECTORY_FIX}"
            )


def _overrides_directories(label_files: list[LabelFile], index: ImageIndex, config: DataConfig) -> bool:
    """Return whether the first file labels over a quarter of the images, with classes or splits of its own."""
    label_file = label_files[0]
    table = label_file.table
    split_columns = find_split_columns(table)
    used_columns = [label_file.image_column, *split_columns]
    other_columns = [column for column in table.get_data_columns() if column not in used_columns]
    if not other_columns or not _lists_training_images(label_file):
        return False
    rows, directories = [], []
    for _, cells in table.rows:
        images = index.find_images(cells[label_file.image_column], label_file.directory, label_file.split)
        if len(images) == 1:
            rows.append(cells)
            directories.append(posixpath.dirname(images[0]))
    if 4 * len(rows) <= len(index.tree.images):
        return False
    if config.label_column_name or config.task_column:
        return True
    names = list(map(posixpath.basename, directories))
    for column in other_columns:
        values = [cells[column] for cells in rows]
        if len(set(zip(values, names, strict=True))) == len(set(values)) == len(set(names)) > 1:
            # The classes are the same, but a split that keeps related images on one side must not be redrawn.
            has_split_file = not all(map(_lists_training_images, label_files))
            has_split_directories = any(detect_directory_split(posixpath.dirname(path)) for path in set(directories))
            return (has_split_file or bool(split_columns)) and not has_split_directories
    if not find_label_columns(table, config, used_columns, can_infer=True):
        raise InputError(f"{make_column_error(table, 'label', 'label_column_name')} {_DIRECTORY_FIX}")
    return True


def _validate_unique(label_files: list[LabelFile]) -> None:
    paths_by_role = defaultdict(list)
    for label_file in label_files:
        paths_by_role[label_file.directory, label_file.split].append(label_file.table.path)
    for paths in paths_by_role.values():
        if len(paths) > 1:
            raise InputError(
                f"{format_name_sample([path.name for path in paths])} in {paths[0].parent} could each hold the labels. "
                "Give one of them as dataset_name."
            )
