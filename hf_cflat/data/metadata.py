"""Conversion of the rows of label files into dataset splits.

Splits come from a column of split names, else from the names of several label files, else from the images' directories.
"""

import logging
import posixpath
import re
from collections import defaultdict
from typing import NamedTuple

import datasets

from hf_cflat.data.class_names import clean_name, find_compound_label, is_missing_label, match_names, sort_names
from hf_cflat.data.config import DataConfig
from hf_cflat.data.files import format_name_sample, log_skipped
from hf_cflat.data.image_index import ImageIndex
from hf_cflat.data.label_files import LabelFile
from hf_cflat.data.split_names import TEST, TRAIN, UNLABELED, detect_splits, get_standard_split
from hf_cflat.data.table_columns import (
    find_columns,
    find_label_columns,
    find_named_image_columns,
    find_split_columns,
    make_column_error,
    read_row_labels,
)
from hf_cflat.data.tables import Table
from hf_cflat.errors import InputError

logger = logging.getLogger("hf_cflat")

# Names that may also be a missing value, or a number that a spreadsheet has reformatted (1E+03, 1,000).
_DOUBTFUL_LABEL = re.compile(r"NA|nan|null|NULL|None|[\d.,]+[Ee][+-]\d+|\d{1,3}([,. ]\d{3})+")
_MIN_PLACEHOLDER_ROW_COUNT = 10


class _Row(NamedTuple):
    table: Table
    number: int
    image: str
    label: str | None
    domain: str | None
    split: str | None
    has_empty_label: bool

    @property
    def location(self) -> str:
        return self.table.format_location(self.number)


def read_metadata(
    label_files: list[LabelFile], index: ImageIndex, config: DataConfig, require_domains: bool
) -> dict[str, datasets.Dataset]:
    """Return the splits that some label files list.

    Args:
        label_files: The files, with those of training images first.
        index: The dataset's images.
        config: The data settings.
        require_domains: Whether a missing `task_column` is an error.

    Raises:
        InputError: A row references no single image, or has several labels. The message gives its line.
    """
    rows: list[_Row] = []
    label_name = None
    for label_file in label_files:
        _validate_header(label_file, index, config)
        columns = _find_role_columns(label_file, config, require_domains, label_name, is_first=not rows)
        if not columns["label"]:
            logger.warning(f"Skipped {label_file.table.path}, which has no labels.")
            continue
        if not rows and len(columns["label"]) == 1:
            label_name = label_file.table.header[columns["label"][0]]
        rows += _read_rows(label_file, columns, index, config, use_file_split=len(label_files) > 1)
    _validate_labels(rows, config.exact_class_names)

    rows_by_split = _group_by_split(rows, config)
    listed_images = {row.image for row in rows}
    root = index.tree.root
    log_skipped(root, "images that no row lists", [image for image in index.tree.images if image not in listed_images])
    log_skipped(root, "images outside the splits", [row.image for row in rows_by_split.pop(UNLABELED, [])])
    class_names = sort_names({row.label for row in rows if row.label is not None})
    domain_names = sort_names({row.domain for row in rows if row.domain is not None})
    splits = {}
    for name, split_rows in rows_by_split.items():
        _validate_empty_labels(split_rows)
        if get_standard_split(name) == TEST and len(class_names) > 1 and not config.eval_split_name:
            _validate_test_labels(split_rows)
        values = {config.label_column_name or "label": ([row.label for row in split_rows], class_names)}
        if config.task_column and all(row.domain for row in split_rows):
            values[config.task_column] = [row.domain for row in split_rows], domain_names
        images = [row.image for row in split_rows]
        splits[name] = index.tree.build_dataset(config.image_column_name or "image", images, values)
    return splits


def _validate_header(label_file: LabelFile, index: ImageIndex, config: DataConfig) -> None:
    """Raise if the line that was taken as the header is a data row."""
    header = label_file.table.header
    is_named = bool(find_named_image_columns(header, config))
    if not is_named and index.find_images(header[label_file.image_column], label_file.directory):
        raise InputError(f"{label_file.table.path} has no header. Start it with a line such as file_name,label.")


def _find_role_columns(
    label_file: LabelFile, config: DataConfig, require_domains: bool, label_name: str | None, is_first: bool
) -> dict[str, list[int]]:
    """Return the label, domain and split columns. Only a file of test or validation images may lack labels."""
    table = label_file.table
    domain_columns = find_columns(table.header, config.task_column) if config.task_column else []
    named_label_columns = find_columns(table.header, config.label_column_name) if config.label_column_name else []
    split_columns = find_split_columns(table)
    split_columns = [] if split_columns in (domain_columns, named_label_columns) else split_columns
    label_config = config
    if label_name is not None and find_columns(table.header, label_name):
        label_config = DataConfig(label_column_name=label_name)
    used_columns = [label_file.image_column, *domain_columns, *split_columns]
    label_columns = find_label_columns(table, label_config, used_columns, can_infer=is_first)

    if not label_columns:
        split = label_file.split or detect_splits([label_file.directory]).get(label_file.directory, TRAIN)
        if split == TRAIN or (is_first and label_file.split):
            raise make_column_error(table, "label", "label_column_name")
    elif len(domain_columns) > 1 or (config.task_column and require_domains and not domain_columns):
        raise make_column_error(table, "domain", "task_column")
    elif len(split_columns) > 1:
        raise make_column_error(table, "split", "")
    return {"label": label_columns, "domain": domain_columns, "split": split_columns}


def _read_rows(
    label_file: LabelFile, columns: dict[str, list[int]], index: ImageIndex, config: DataConfig, use_file_split: bool
) -> list[_Row]:
    table = label_file.table
    required_columns = [label_file.image_column, *columns["domain"], *columns["split"]]
    rows = []
    for number, cells in table.rows:
        location = table.format_location(number)
        for column in (*required_columns, *columns["label"]):
            if "\n" in cells[column]:
                raise InputError(f"{location}: {table.header[column]} spans several lines. Close its quote.")
            if not cells[column] and column in required_columns:
                raise InputError(f"{location}: {table.header[column]} is empty. Fill it in, or remove the row.")

        labels = read_row_labels(table, number, cells, columns["label"], config.exact_class_names)
        if len(labels) > 1:
            raise InputError(
                f"{location}: the row has several labels, {format_name_sample(labels)}. Keep one, or remove the row."
            )
        label = clean_name(labels[0]) if labels and labels[0] else None
        has_empty_label = not cells[columns["label"][0]] and not table.is_label_studio_export
        domain = clean_name(cells[columns["domain"][0]]) if columns["domain"] else None
        split = label_file.split if use_file_split else None
        if columns["split"]:
            split = clean_name(cells[columns["split"][0]])
            if not config.is_split_name(split):
                raise InputError(f"{location}: the split {split!r} is unknown. Write train, test or validation.")
            split = get_standard_split(split)

        reference = cells[label_file.image_column]
        images = index.find_images(reference, label_file.directory, label_file.split or split)
        if len(images) > 1:
            raise InputError(
                f"{location}: {reference!r} could be {format_name_sample(images)}. "
                "Set image_directory to the directory of the labeled images, or give full paths."
            )
        if not images:
            raise InputError(
                f"{location}: there is no image {reference!r} in {index.tree.root / label_file.directory}. "
                "Correct or remove the row, or set image_directory."
            )
        rows.append(_Row(table, number, images[0], label, domain, split, has_empty_label))
    return rows


def _validate_labels(rows: list[_Row], exact: bool) -> None:
    """Raise if an image has several labels, in one cell or in several rows."""
    first_row_by_label: dict[str, _Row] = {}
    for row in rows:
        if row.label is not None and (exact or not is_missing_label(row.label)):
            first_row_by_label.setdefault(row.label, row)
    matches = match_names(list(first_row_by_label), [], exact)
    first_label_by_image: dict[str, tuple[str, _Row]] = {}
    for row in rows:
        if row.label in matches:
            label, first_row = first_label_by_image.setdefault(row.image, (matches[row.label], row))
            if label != matches[row.label]:
                raise InputError(
                    f"{row.location}: {row.image!r} is {row.label!r}, but {first_row.location} says "
                    f"{first_row.label!r}. Give each image one label."
                )
    if exact:
        return
    compound_label = find_compound_label(first_row_by_label)
    if compound_label is not None:
        raise InputError(
            f"{first_row_by_label[compound_label].location}: {compound_label!r} lists several labels. "
            "Give each image one label, or set exact_class_names if it is one class."
        )
    for label in filter(_DOUBTFUL_LABEL.fullmatch, first_row_by_label):
        logger.warning(
            f"{first_row_by_label[label].location}: the label {label!r} is read as a class name. "
            "Correct it if it is a missing value or a reformatted number."
        )
        break


def _validate_empty_labels(rows: list[_Row]) -> None:
    """An empty label is an omission, unless the entire split is unlabeled."""
    if any(row.label is not None for row in rows):
        for row in rows:
            if row.has_empty_label:
                raise InputError(f"{row.location}: the label is empty. Fill it in, write -1, or remove the row.")


def _validate_test_labels(rows: list[_Row]) -> None:
    """Raise if all test rows have one label, with which a competition may have hidden the true ones."""
    label, *other_labels = {row.label or "" for row in rows}
    if len(rows) >= _MIN_PLACEHOLDER_ROW_COUNT and not other_labels and not is_missing_label(label):
        raise InputError(
            f"{rows[0].table.path}: all test images have the label {label!r}, which could be a placeholder. "
            "Set eval_split_name=test if it is their class. Otherwise remove those rows."
        )


def _group_by_split(rows: list[_Row], config: DataConfig) -> dict[str, list[_Row]]:
    """Group by the split column or the file's name, or else by directory where those are splits and not classes."""
    directory_names = {name for row in rows for name in row.image.split("/")[:-1]}
    split_by_name = detect_splits(directory_names)
    split_by_name |= {name: get_standard_split(name) for name in directory_names if config.is_split_name(name)}
    directory_splits = []
    for row in rows:
        names = [name for name in posixpath.dirname(row.image).split("/") if name in split_by_name]
        directory_splits.append(split_by_name[names[0]] if names and names != [row.label] else None)
    is_by_directory = None not in directory_splits or len(set(directory_splits) - {None}) > 1

    rows_by_split = defaultdict(list)
    for row, directory_split in zip(rows, directory_splits, strict=True):
        default_split = (directory_split or UNLABELED) if is_by_directory else config.train_split_name
        rows_by_split[row.split or default_split].append(row)
    if set(rows_by_split) == {UNLABELED}:
        return {config.train_split_name: rows}
    return rows_by_split
