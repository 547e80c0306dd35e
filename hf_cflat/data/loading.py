"""Selection of the splits to train and test on, from a path, a Hub id or a `datasets` object."""

import logging
import os
from collections.abc import Callable, Mapping, Sequence
from copy import copy
from dataclasses import replace
from itertools import starmap
from typing import TypeAlias, TypeVar

import datasets
import numpy as np

from hf_cflat.data.columns import UnlabeledSplitError, read_split
from hf_cflat.data.config import DataConfig, SettingMismatchError
from hf_cflat.data.files import PathLike
from hf_cflat.data.holdout import hold_out_by_content, hold_out_by_index
from hf_cflat.data.images import MapJobs
from hf_cflat.data.sources import load_source
from hf_cflat.data.split_names import TEST, TRAIN, VALIDATION, get_standard_split
from hf_cflat.data.splits import Split
from hf_cflat.errors import InputError, wrap_errors

logger = logging.getLogger("hf_cflat")

Result = TypeVar("Result")
Splits = Mapping[str, datasets.Dataset]
Data: TypeAlias = PathLike | Splits | datasets.Dataset


def read_train_and_test(
    dataset: Data | None,
    config: DataConfig,
    seed: int,
    trained_hashes: np.ndarray | None = None,
    unrecorded_class_names: Sequence[str] = (),
    exempt_class_names: Sequence[str] = (),
    map_jobs: MapJobs = starmap,
) -> tuple[Split, Split]:
    """Return the split to train on and the split to score on.

    Without a labeled test split, part of the training split is held out. With `config.validation_fraction`, both
    results come from the training images, and neither has a test image.

    Args:
        dataset: The dataset. None reads `config.dataset_name`.
        config: The splits and columns to use.
        seed: The seed of the validation holdout, and of the test holdout unless `config.holdout_seed` is set.
        trained_hashes: The content hashes of the images that the model has trained on. None of them is scored.
        unrecorded_class_names: The model's classes if `trained_hashes` is incomplete, as after a task was moved.
        exempt_class_names: The classes that were trained with another holdout. None of their images is held out.
        map_jobs: Runs the jobs that hash the images.
    """
    excluded_hashes = np.empty(0, dtype=np.int64) if trained_hashes is None else trained_hashes

    def hold_out(split: Split, fraction: float, holdout_seed: int, purpose: str) -> tuple[Split, Split]:
        if config.holdout_strategy == "index":
            return hold_out_by_index(split, fraction, holdout_seed)
        return hold_out_by_content(
            split, fraction, holdout_seed, purpose, excluded_hashes, unrecorded_class_names, exempt_class_names
        )

    splits = _load_splits(dataset, config, require_domains=True)
    train_name = _require_split_name(splits, "train_split_name", config.train_split_name)
    train = replace(_read_split(splits[train_name], config, require_domains=True), map_jobs=map_jobs)
    test, _ = _read_test_split(splits, config, require_domains=True)
    if test is None:
        test_seed = seed if config.holdout_seed is None else config.holdout_seed
        train, test = hold_out(train, config.holdout_fraction, test_seed, TEST)
        _log_holdout(train, test, config.holdout_fraction, test_seed)
    if config.validation_fraction:
        train, test = hold_out(train, config.validation_fraction, seed, VALIDATION)
    if config.holdout_strategy == "content":
        test = replace(test, excluded_hashes=excluded_hashes)
    return train, replace(test, map_jobs=map_jobs)


def _log_holdout(train: Split, test: Split, fraction: float, seed: int) -> None:
    untested_count = len(train.class_names) - len(test.class_names)
    logger.warning(
        f"The dataset has no labeled test split, so {len(test.images)} of its {len(train.images) + len(test.images)} "
        f"images are held out for testing (holdout_fraction={fraction}, seed {seed})."
        + (f" Classes with no image to spare for testing: {untested_count}." if untested_count else "")
    )


def read_test(
    dataset: Data | None, config: DataConfig, trained_hashes: np.ndarray | None = None, map_jobs: MapJobs = starmap
) -> Split:
    """Return the labeled test split, or else all labeled images. It has domains if it has the `task_column`.

    Args:
        dataset: The dataset. None reads `config.dataset_name`.
        config: The splits and columns to use.
        trained_hashes: The content hashes of the images that the model has trained on. They are removed, unless no
            other image would remain or `config.eval_split_name` is the training split.
        map_jobs: Runs the jobs that hash the images.
    """
    splits = _load_splits(dataset, config, require_domains=False)
    test: Split | None = None
    unlabeled_names: list[str] = []
    if len(splits) > 1:
        test, unlabeled_names = _read_test_split(splits, config, require_domains=False)
    if test is None:
        parts = [split for name, split in splits.items() if name not in unlabeled_names] or list(splits.values())
        with wrap_errors("Cannot concatenate the dataset's splits", "Set eval_split_name to one of them.", ValueError):
            combined = parts[0] if len(parts) == 1 else datasets.concatenate_datasets(parts)
        test = _read_split(combined, config, require_domains=False)
    if trained_hashes is None or not len(trained_hashes):
        return test

    test = replace(test, map_jobs=map_jobs)
    is_trained = np.isin(test.compute_hashes(), trained_hashes)
    if not is_trained.any():
        return test
    overlap = f"The model has trained on {is_trained.sum()} of the {len(is_trained)} images"
    if get_standard_split(config.eval_split_name or "") != TRAIN and not is_trained.all():
        logger.warning(f"{overlap}, which are not scored. To score them too, set eval_split_name=train.")
        return test.select(np.flatnonzero(~is_trained))
    logger.warning(f"{overlap}, so the result is not a test accuracy.")
    return test


def read_with_inherited_fallback(
    read: Callable[[DataConfig], Result], config: DataConfig, inherited: Mapping[str, object]
) -> Result:
    """Call `read`, resetting any inherited column or split setting that does not apply to the dataset.

    Args:
        read: Reads the dataset with the given settings.
        config: The settings, some of them inherited from a saved task.
        inherited: The settings of that task.
    """
    while True:
        try:
            return read(config)
        except SettingMismatchError as error:
            name = error.setting
            default = getattr(DataConfig, name, None)
            if name not in inherited or getattr(config, name) != inherited[name] or inherited[name] == default:
                raise
        config = copy(config)
        setattr(config, name, default)


def _read_test_split(splits: Splits, config: DataConfig, require_domains: bool) -> tuple[Split | None, list[str]]:
    """Return the first labeled one of the test and validation splits, and the names of the unlabeled ones before it."""
    if config.eval_split_name:
        selected_name = _require_split_name(splits, "eval_split_name", config.eval_split_name)
        return _read_split(splits[selected_name], config, require_domains), []
    unlabeled_names: list[str] = []
    for standard_name in (TEST, VALIDATION):
        # A run that trains on the validation split must not test on it too.
        if standard_name == get_standard_split(config.train_split_name):
            continue
        name = _find_split_name(splits, "eval_split_name", standard_name)
        if name is None:
            continue
        try:
            return _read_split(splits[name], config, require_domains), unlabeled_names
        except UnlabeledSplitError:
            pass
        except SettingMismatchError as error:
            # Only a split whose columns differ from the others' can be the one that lacks labels.
            has_same_columns = all(split.features == splits[name].features for split in splits.values())
            if error.setting != "label_column_name" or has_same_columns:
                raise
        logger.warning(f"Skipped the split {name!r}, which has no labels.")
        unlabeled_names.append(name)
    return None, unlabeled_names


def _require_split_name(splits: Splits, setting: str, name: str) -> str:
    split_name = _find_split_name(splits, setting, name)
    if split_name is None:
        raise SettingMismatchError(
            f"The dataset has no split named {name}, only {', '.join(map(str, splits))}. "
            f"Add that split, or set {setting}.",
            setting,
        )
    return split_name


def _find_split_name(splits: Splits, setting: str, name: str) -> str | None:
    """Return the key of the split `name` in any of its spellings, or None."""
    if name in splits:
        return name
    matches = [key for key in splits if get_standard_split(str(key)) == get_standard_split(name)]
    if len(matches) > 1:
        raise InputError(f"The splits {' and '.join(matches)} could each be {name}. Set {setting} to one of them.")
    return matches[0] if matches else None


def _load_splits(dataset: Data | None, config: DataConfig, require_domains: bool) -> Splits:
    dataset = config.dataset_name if dataset is None else dataset
    if dataset is None or dataset == "":
        raise InputError("There is no data. Set dataset_name, or pass a dataset.")
    if isinstance(dataset, str | os.PathLike):
        return load_source(dataset, config, require_domains)
    splits = dataset if isinstance(dataset, Mapping) else {config.train_split_name: dataset}
    for split in splits.values() or [dataset]:
        if not isinstance(split, datasets.Dataset):
            raise InputError(
                f"The data is a {type(split).__name__}. Pass a path, a Hub id, a Dataset or a DatasetDict, "
                "loaded without streaming."
            )
    return splits


def _read_split(split: datasets.Dataset, config: DataConfig, require_domains: bool) -> Split:
    task_column = config.task_column if require_domains or config.task_column in split.features else None
    return read_split(split, config.image_column_name, config.label_column_name, task_column, config.exact_class_names)
