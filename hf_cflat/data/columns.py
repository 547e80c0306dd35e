"""Reading a `datasets.Dataset` as a `Split`: its image, label and domain columns."""

import logging
from collections.abc import Callable, Iterable, Mapping

import datasets
import numpy as np

from hf_cflat.data.class_names import (
    find_ambiguous_placeholder,
    find_compound_label,
    is_missing_label,
    match_names,
    normalize_nfc,
    sort_names,
)
from hf_cflat.data.config import SettingMismatchError
from hf_cflat.data.images import ENCODED_IMAGE, LabeledImages
from hf_cflat.data.splits import Split
from hf_cflat.errors import InputError

logger = logging.getLogger("hf_cflat")

_MISSING = -1


class UnlabeledSplitError(InputError):
    """No row of a split has a label."""


def read_split(
    dataset: datasets.Dataset,
    image_column: str | None,
    label_column: str | None,
    task_column: str | None = None,
    exact_class_names: bool = False,
) -> Split:
    """Return the labeled rows of a dataset. No image is read.

    Args:
        dataset: One split of a dataset.
        image_column: The column of images. None detects it by name, then by type.
        label_column: The column of labels. None detects it by name, then by type.
        task_column: The column of domains, if the tasks are domains.
        exact_class_names: Take every label literally.

    Raises:
        SettingMismatchError: A column is missing or ambiguous.
        UnlabeledSplitError: No row has a label.
    """
    if not len(dataset):
        raise InputError("A split of the dataset is empty. Add images to it, or remove it.")
    dataset = dataset.with_format(None)
    features = {column: feature for column, feature in dataset.features.items() if column != task_column}
    image_column = _find_column(features, "image", image_column, _is_image, _can_hold_images)
    label_column = _find_column(features, "label", label_column, _is_class_label, _can_hold_labels)
    if task_column is not None and not _can_hold_labels(dataset.features.get(task_column)):
        raise SettingMismatchError(
            f"task_column={task_column!r} is not a column of strings or integers. "
            f"The dataset's columns are: {_describe_features(dataset.features)}. Name one of those, or unset it.",
            "task_column",
        )

    table = dataset.select_columns(image_column).cast_column(image_column, ENCODED_IMAGE)
    if image_column != "image":
        table = table.rename_column(image_column, "image")
    labels, class_names = _read_labels(dataset, label_column, exact_class_names)
    domains: np.ndarray | None = None
    domain_names: list[str] = []
    if task_column is not None:
        domains, domain_names = _read_domains(dataset, task_column, exact_class_names)
    split = Split(LabeledImages(table, labels), class_names, domains, domain_names, exact_class_names)

    labeled_rows = np.flatnonzero(labels != _MISSING)
    if len(labeled_rows) == len(labels):
        return split
    logger.warning(f"Skipped {len(labels) - len(labeled_rows)} of {len(labels)} images, which have no label.")
    return split.select(labeled_rows)


def _read_labels(dataset: datasets.Dataset, column: str, exact: bool) -> tuple[np.ndarray, list[str]]:
    labels, names = _read_categories(dataset, column, sorted)
    if not exact:
        _validate_labels(names, column, is_text="string" in dataset.features[column].dtype)
        missing_labels = [label for label, name in enumerate(names) if is_missing_label(name)]
        labels[np.isin(labels, missing_labels)] = _MISSING
    if (labels == _MISSING).all():
        raise UnlabeledSplitError(
            f"No image of the split has a label in column {column!r}. Label the images, or select another split."
        )
    return labels, names


def _validate_labels(names: list[str], column: str, is_text: bool) -> None:
    placeholder = find_ambiguous_placeholder(names)
    if placeholder is not None:
        raise InputError(
            f"Column {column!r} has the labels {', '.join(names[:5])}, so {placeholder} could be a class or mark "
            "unlabeled images. Set exact_class_names if it is a class. Otherwise remove those images."
        )
    compound_label = find_compound_label(names) if is_text else None
    if compound_label is not None:
        raise InputError(
            f"The value {compound_label!r} in column {column!r} lists several labels. "
            "Give each image one label, or set exact_class_names if it is one class."
        )


def _read_domains(dataset: datasets.Dataset, column: str, exact: bool) -> tuple[np.ndarray, list[str]]:
    domains, spellings = _read_categories(dataset, column, sort_names)
    if (domains == _MISSING).any():
        raise InputError(f"task_column={column!r} has rows without a value. Fill them in, or remove them.")
    by_frequency = [spellings[index] for index in np.argsort(-np.bincount(domains), kind="stable")]
    matches = match_names(by_frequency, [], exact)
    names = list(dict.fromkeys(matches[spelling] for spelling in spellings))
    return np.array([names.index(matches[spelling]) for spelling in spellings], dtype=np.int64)[domains], names


def _read_categories(
    dataset: datasets.Dataset, column: str, sort_strings: Callable[[Iterable[str]], list[str]]
) -> tuple[np.ndarray, list[str]]:
    """Return each row's index into the names, or `_MISSING` for a null or a negative `ClassLabel`, and the names."""
    values = dataset.select_columns(column).with_format("arrow")[:][column]
    feature = dataset.features[column]
    distinct_values, value_indices = np.unique(values.drop_null().to_numpy(), return_inverse=True)
    if _is_class_label(feature):
        spellings = {index: feature.names[value] for index, value in enumerate(distinct_values) if value >= 0}
    else:
        spellings = dict(enumerate(map(str, distinct_values)))
    ordered = sort_strings(spellings.values()) if "string" in feature.dtype else spellings.values()
    index_by_name = {name: index for index, name in enumerate(dict.fromkeys(map(normalize_nfc, ordered)))}

    name_indices = np.full(len(distinct_values), _MISSING, dtype=np.int64)
    name_indices[list(spellings)] = [index_by_name[normalize_nfc(spelling)] for spelling in spellings.values()]
    indices = np.full(len(values), _MISSING, dtype=np.int64)
    indices[values.is_valid().to_numpy()] = name_indices[value_indices]
    return indices, list(index_by_name)


def _find_column(
    features: Mapping[str, object],
    role: str,
    name: str | None,
    is_typical: Callable[[object], bool],
    is_usable: Callable[[object], bool],
) -> str:
    """Return the column `name`, or else the one usable column named after `role`, or else the one of typical type."""
    if name is not None:
        if name in features and is_usable(features[name]):
            return name
        problem = f"Column {name!r} holds no {role}s" if name in features else f"The dataset has no column {name!r}"
    else:
        conventional = [column for column in features if column.lower() in (role, f"{role}s")]
        candidates = [column for column in conventional if is_usable(features[column])]
        candidates = candidates or [column for column in features if is_typical(features[column])]
        if len(candidates) == 1:
            return candidates[0]
        problem = f"The dataset has several {role} columns" if candidates else f"The dataset has no {role} column"
    raise SettingMismatchError(
        f"{problem}. Its columns are: {_describe_features(features)}. "
        f"Set {role}_column_name to the column with one {role} per row.",
        f"{role}_column_name",
    )


def _describe_features(features: Mapping[str, object]) -> str:
    return ", ".join(f"{column} ({getattr(feature, '_type', 'nested')})" for column, feature in features.items())


def _is_image(feature: object) -> bool:
    return isinstance(feature, datasets.Image)


def _can_hold_images(feature: object) -> bool:
    """Parquet files that `datasets` did not write hold images as plain bytes."""
    is_binary = isinstance(feature, datasets.Value) and feature.dtype in ("binary", "large_binary")
    return _is_image(feature) or is_binary or (isinstance(feature, dict) and "bytes" in feature)


def _is_class_label(feature: object) -> bool:
    return isinstance(feature, datasets.ClassLabel)


def _can_hold_labels(feature: object) -> bool:
    if isinstance(feature, datasets.Value):
        return any(dtype in feature.dtype for dtype in ("int", "string", "bool"))
    return _is_class_label(feature)
