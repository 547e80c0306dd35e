"""Reading the optional images of old classes that `learn` takes: `regression_dataset` and `reference_dataset`."""

import logging
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
from datasets import Dataset

from hf_cflat.continual.config import ContinualConfig
from hf_cflat.continual.evaluation import relabel_test_images
from hf_cflat.continual.state import LearnerState
from hf_cflat.continual.trained_images import TrainedImages
from hf_cflat.data import Data, DataConfig, LabeledImages, Split, Task, read_test, read_with_inherited_fallback
from hf_cflat.data.columns import UnlabeledSplitError
from hf_cflat.data.files import find_image_files, format_name_sample
from hf_cflat.data.images import ImageEntry
from hf_cflat.errors import InputError, add_error_context
from hf_cflat.formats.edits import map_former_names
from hf_cflat.formats.results import TaskRecord
from hf_cflat.methods import Method
from hf_cflat.methods.damped_lda import DampedLDA

OLD_DATA_SETTINGS = ("regression_dataset", "reference_dataset")
MAX_REFERENCE_SIZE = 5_000
MIN_REFERENCE_SIZE = 30
"""The largest margin of `n` images exceeds that of an unseen image with a probability of `n / (n + 1)`."""
_REFERENCE_LABEL = "reference image"

logger = logging.getLogger("hf_cflat")


class OldData(NamedTuple):
    """Images of the classes that a run starts with.

    Args:
        regression: The images to score before and after each task, with the model's labels.
        reference: Images of an extended checkpoint's own classes. Their labels are unused.
    """

    regression: LabeledImages | None = None
    reference: LabeledImages | None = None


def read_old_data(
    args: ContinualConfig,
    datasets: Mapping[str, Data],
    state: LearnerState,
    tasks: Sequence[Task],
    trained_images: TrainedImages,
) -> OldData:
    """Read and verify both datasets.

    Args:
        args: The run's settings.
        datasets: Objects that replace the paths in `args`, by setting name.
        state: The state before the run, or after any of its tasks.
        tasks: The run's tasks.
        trained_images: The training images of earlier runs.
    """
    regression_source, reference_source = (datasets.get(name, getattr(args, name)) for name in OLD_DATA_SETTINGS)
    method = state.method
    old_names = method.model.class_names[: tasks[0].first_label]
    if not old_names and (regression_source is not None or reference_source is not None):
        raise InputError("train has no old classes for regression_dataset or reference_dataset. Give them to learn.")
    if args.max_accuracy_drop is not None and regression_source is None:
        raise InputError(f"max_accuracy_drop={args.max_accuracy_drop} needs images to score. Set regression_dataset.")
    regression = reference = None
    hashes = trained_images.add_tasks(list(tasks)).hashes if old_names else trained_images.hashes
    if reference_source is None:
        _check_missing_reference(method)
    else:
        if not (isinstance(method, DampedLDA) and method.statistics.original_count):
            raise InputError("reference_dataset applies only to a classifier that was trained elsewhere. Omit it.")
        added_names = [*old_names[method.statistics.original_count :], *(n for task in tasks for n in task.class_names)]
        current_names = set(old_names)
        added_names += [
            former
            for former, name in map_former_names(state.history).items()
            if name in added_names and former not in current_names and former not in added_names
        ]
        with add_error_context("reference_dataset"):
            split = _select_reference(_read_reference(reference_source, args), added_names)
        reference, hashes = split.images, np.concatenate([hashes, split.compute_hashes()])
    if regression_source is not None:
        with add_error_context("regression_dataset"):
            split = _read_split(regression_source, args, None, hashes)
            regression = _select_regression(split, old_names, state.history)
    return OldData(regression, reference)


def _check_missing_reference(method: Method) -> None:
    """Warn for an extended checkpoint, or raise `InputError` if its threshold was fitted on reference images."""
    if not (isinstance(method, DampedLDA) and method.statistics.original_count):
        return
    if method.head_fit.extension and method.head_fit.extension.has_reference:
        raise InputError(
            "This classifier was extended with a reference_dataset, whose threshold does not protect the original "
            "classes from further ones. Set reference_dataset again."
        )
    logger.warning(
        "Without images of the original classes, the threshold assumes that they resemble the new images, and rejects "
        f"many of those. Set reference_dataset to {MIN_REFERENCE_SIZE} or more to learn the new classes better."
    )


def _read_split(source: Data, args: ContinualConfig, split_name: str | None, hashes: np.ndarray | None = None) -> Split:
    """Use the split and the training data's column names where the dataset has them."""
    optional = {"image_column_name": args.image_column_name, "label_column_name": args.label_column_name}
    config = DataConfig(exact_class_names=args.exact_class_names, eval_split_name=split_name)
    vars(config).update(optional)
    read = partial(read_test, source, trained_hashes=hashes)
    return read_with_inherited_fallback(read, config, optional | {"eval_split_name": split_name})


def _read_reference(source: Data, args: ContinualConfig) -> Split:
    """Labels are optional. They only serve to leave out the images of added classes."""
    if isinstance(source, Dataset) and len(source.features) == 1:
        source = source.add_column("label", [_REFERENCE_LABEL] * len(source))
    try:
        return _read_split(source, args, "train")
    except UnlabeledSplitError:
        if not (isinstance(source, str) and Path(source).is_dir()):
            raise
    entries: list[ImageEntry] = [{"bytes": None, "path": str(path)} for path in find_image_files(source)]
    return Split(LabeledImages.from_entries(entries, [0] * len(entries)), [_REFERENCE_LABEL])


def _select_reference(split: Split, added_names: list[str]) -> Split:
    rows = np.flatnonzero(split.relabel(added_names).labels < 0)
    if len(rows) < MIN_REFERENCE_SIZE:
        raise InputError(f"It has {len(rows)} images outside the added classes. Give {MIN_REFERENCE_SIZE} or more.")
    split = split.select(np.sort(np.random.default_rng(0).permutation(rows)[:MAX_REFERENCE_SIZE]))
    split.images.verify(split.class_names)
    return split


def _select_regression(split: Split, old_names: list[str], history: Sequence[TaskRecord]) -> LabeledImages:
    images = relabel_test_images(split, old_names, history)
    skipped_names = [split.class_names[label] for label in np.unique(split.images.labels[images.labels < 0])]
    if len(skipped_names) == len(split.class_names):
        raise InputError(
            f"The model knows none of its classes, such as {skipped_names[0]!r}. "
            f"Use the model's class names, such as {old_names[0]!r}."
        )
    if skipped_names:
        logger.warning(f"regression_dataset: skipped {format_name_sample(skipped_names)}, which are not old classes.")
    images = images.select(np.flatnonzero(images.labels >= 0))
    images.verify(old_names)
    return images
