"""Detection of the image column and the label columns of a label file."""

import ast
import re
from collections.abc import Callable, Collection
from contextlib import suppress

from hf_cflat.data.config import DataConfig, SettingMismatchError
from hf_cflat.data.files import get_suffix
from hf_cflat.data.split_names import SPLIT_SPELLINGS, TRAIN, get_standard_split
from hf_cflat.data.tables import Table, normalize_column_name
from hf_cflat.errors import InputError

ROBOFLOW_NAME = "_classes.csv"
_CONVENTIONAL_LABEL_NAMES = (
    *("class", "class_name", "class_label", "class_id", "label_name", "category", "target", "choice"),
    *("diagnosis", "species", "breed"),
)
_FLAG_VALUES = {
    "0": False,
    "0.0": False,
    "0,0": False,
    "false": False,
    "1": True,
    "1.0": True,
    "1,0": True,
    "true": True,
}
_FRACTIONAL_NUMBER = re.compile(r"-?\d+[.,]0*[1-9]\d*")
# Python would concatenate them.
_ADJACENT_STRINGS = re.compile(r"""(['"])\s+(['"])""")
_SAMPLE_SIZE = 200


def find_columns(header: list[str], name: str) -> list[int]:
    """Return the indices of the columns called `name`: exactly, or else in any case and with any separators.

    Args:
        header: The column names.
        name: The name to look for.
    """
    exact_matches = [index for index, cell in enumerate(header) if cell == name]
    key = normalize_column_name(name)
    return exact_matches or [index for index, cell in enumerate(header) if normalize_column_name(cell) == key]


def find_split_columns(table: Table) -> list[int]:
    """Return the columns called `split`, or else those that hold only `train` and other split names.

    Args:
        table: The label file.
    """

    def holds_splits(index: int) -> bool:
        splits = set(map(get_standard_split, table.get_column(index)))
        return {TRAIN} < splits <= SPLIT_SPELLINGS.keys()

    unlabeled_columns = [index for index in table.get_data_columns() if not _has_label_name(table, index)]
    return find_columns(table.header, "split") or list(filter(holds_splits, unlabeled_columns))


def _has_label_name(table: Table, index: int) -> bool:
    names = ("label", "labels", *_CONVENTIONAL_LABEL_NAMES)
    return normalize_column_name(table.header[index]) in map(normalize_column_name, names)


def find_named_image_columns(header: list[str], config: DataConfig) -> list[int]:
    """Return the columns that `image_column_name` or the convention of `datasets` names as images.

    `datasets` calls the images of `file_name` "image", and those of `photo_file_name` "photo".

    Args:
        header: The column names.
        config: The data settings.
    """
    name = config.image_column_name
    if name is not None and name != "image":
        return find_columns(header, f"{name}_file_name") or find_columns(header, name)
    suffixed = [index for index, cell in enumerate(header) if cell.endswith("_file_name") and name is None]
    conventional = find_columns(header, "file_name") or find_columns(header, "image_file_name")
    return conventional or suffixed or find_columns(header, "image")


def find_image_columns(table: Table, config: DataConfig, is_image: Callable[[str], bool]) -> list[int]:
    """Return the columns named as images, or else those that reference the most distinct images.

    Args:
        table: The label file.
        config: The data settings.
        is_image: Returns whether a cell references an image.
    """
    named_columns = find_named_image_columns(table.header, config)
    if named_columns or config.image_column_name:
        return named_columns
    scores = {}
    for index in table.get_data_columns():
        references = set(filter(is_image, table.get_column(index)[:_SAMPLE_SIZE]))
        if references and not _has_label_name(table, index):
            # Row numbers can coincide with numeric file names, so an extension or a telling name comes first.
            has_extensions = all(map(get_suffix, references))
            has_image_name = bool(re.search("image|img|file|path|photo", table.header[index].casefold()))
            scores[index] = (has_extensions, has_image_name, len(references))
    return [index for index, score in scores.items() if score == max(scores.values())]


def find_label_columns(table: Table, config: DataConfig, used_columns: Collection[int], can_infer: bool) -> list[int]:
    """Return the column of labels, or the columns of a one-hot encoding, or no column if there is no match.

    Args:
        table: The label file.
        config: The data settings.
        used_columns: The columns of images, domains and splits.
        can_infer: Whether the only remaining column is the label column whatever its name.

    Raises:
        SettingMismatchError: Several columns match.
    """
    remaining = [index for index in table.get_data_columns() if index not in used_columns]
    if config.label_column_name:
        matches = find_columns(table.header, config.label_column_name)
    elif table.path.name.lower() == ROBOFLOW_NAME:
        return [
            index for index in remaining if any(cell.casefold() in _FLAG_VALUES for cell in table.get_column(index))
        ]
    else:
        matches = find_columns(table.header, "label") or find_columns(table.header, "labels")
        matches = matches or [index for name in _CONVENTIONAL_LABEL_NAMES for index in find_columns(table.header, name)]
    matches = [index for index in matches if index not in used_columns]
    if len(matches) > 1:
        raise make_column_error(table, "label", "label_column_name")
    if config.label_column_name:
        return matches

    remaining = [index for index in remaining if normalize_column_name(table.header[index]) not in ("id", "index")]
    remaining = [index for index in remaining if any(table.get_column(index))]
    if matches:
        # One class of a one-hot encoding may have the name of a label column, such as `target`.
        is_one_hot = len(remaining) > 2 and _count_one_hot_rows(table, remaining) == len(table.rows)
        return remaining if is_one_hot else matches
    if len(remaining) > 1:
        # Most rows decide, so that a faulty row is later reported with its line.
        return remaining if 2 * _count_one_hot_rows(table, remaining) > len(table.rows) else []
    if remaining and can_infer and (table.is_label_studio_export or _is_categorical(table.get_column(remaining[0]))):
        return remaining
    return []


def _count_one_hot_rows(table: Table, columns: list[int]) -> int:
    one_hot_count = 0
    for _, cells in table.rows:
        flags = [_FLAG_VALUES.get(cells[index].casefold()) for index in columns]
        one_hot_count += None not in flags and flags.count(True) == 1
    return one_hot_count


def _is_categorical(values: list[str]) -> bool:
    """Captions and measurements are not classes: their values are mostly unique, or fractional."""
    return 2 * len(set(values)) <= len(values) and not any(map(_FRACTIONAL_NUMBER.fullmatch, values))


def read_row_labels(table: Table, number: int, cells: list[str], columns: list[int], exact: bool) -> list[str]:
    """Return the labels of one row: none, one or several.

    Args:
        table: The label file.
        number: The row's line or item number.
        cells: The row's cells.
        columns: The label column, or the columns of a one-hot encoding.
        exact: Take the cell literally, even if it is a serialized list.
    """
    if len(columns) == 1 and table.path.name.lower() != ROBOFLOW_NAME:
        cell = cells[columns[0]]
        return [cell] if exact and not table.is_label_studio_export else _parse_label_cell(cell)
    labels = []
    for index in columns:
        is_set = _FLAG_VALUES.get(cells[index].casefold())
        if is_set is None:
            raise InputError(
                f"{table.format_location(number)}: the one-hot column {table.header[index]!r} holds "
                f"{cells[index]!r}. Write 0 or 1, or set label_column_name to a column of class names."
            )
        # Roboflow exports unannotated images with this column set.
        if is_set and table.header[index].casefold() != "unlabeled":
            labels.append(table.header[index])
    return labels


def _parse_label_cell(cell: str) -> list[str]:
    """Parse `cat`, `['cat', 'dog']`, NumPy's `['cat' 'dog']` or Label Studio's `{"choices": ["cat", "dog"]}`."""
    if cell.startswith(("[", "{")):
        with suppress(ValueError, SyntaxError, TypeError):
            value = ast.literal_eval(_ADJACENT_STRINGS.sub(r"\1, \2", cell))
            labels = value.get("choices") if isinstance(value, dict) else value
            if isinstance(labels, list):
                return [str(label) for label in labels]
    return [cell] if cell else []


def make_column_error(table: Table, role: str, setting: str) -> SettingMismatchError:
    """Return the error for a column that is missing or ambiguous.

    Args:
        table: The label file.
        role: What the column holds.
        setting: The `DataConfig` field that names the column, or "" if there is none.
    """
    fix = f"Set {setting} to its name, or add or rename a column." if setting else "Rename a column."
    location = table.format_location(table.header_number)
    return SettingMismatchError(
        f"{location}: the header {table.header} needs exactly one {role} column. {fix}",
        setting,
    )
