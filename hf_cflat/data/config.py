"""The settings that locate a dataset and select its splits and columns."""

from dataclasses import dataclass, field

from hf_cflat.data.split_names import SPLIT_SPELLINGS, VALIDATION, get_standard_split
from hf_cflat.errors import InputError
from hf_cflat.validation import BELOW_ONE, COUNT, SEED, Range, check_choice, check_ranges

HOLDOUT_STRATEGIES = ("content", "index")
_PROPER_FRACTION = Range("a number above 0 and below 1", lambda value: 0 < value < 1)


class SettingMismatchError(InputError):
    """The dataset lacks the column or split that a setting names.

    Args:
        message: The error message.
        setting: The name of the `DataConfig` field that selects the column or split.
    """

    def __init__(self, message: str, setting: str = "") -> None:
        super().__init__(message)
        self.setting = setting


@dataclass
class DataConfig:
    """The location of a dataset, its splits and its columns."""

    dataset_name: str | None = field(
        default=None,
        metadata={
            "help": "A directory or archive of images, a CSV or JSON label file, a parquet file or directory, "
            "or a Hub id."
        },
    )
    dataset_config_name: str | None = field(
        default=None, metadata={"help": "The dataset's configuration, if it has several."}
    )
    train_split_name: str = field(default="train", metadata={"help": "The split to train on."})
    eval_split_name: str | None = field(
        default=None, metadata={"help": "The split to test on. Default: test, else validation, else a holdout."}
    )
    image_column_name: str | None = field(
        default=None, metadata={"help": "The column of images. Default: detected by name, type or content."}
    )
    label_column_name: str | None = field(
        default=None, metadata={"help": "The column of labels. Default: detected by name, type or content."}
    )
    task_column: str | None = field(
        default=None, metadata={"help": "A column, such as domain, each of whose values is one task."}
    )
    class_directory_depth: int | None = field(
        default=None,
        metadata={
            "help": "The directory level whose names are the classes: 1 for DATASET/CLASS, 2 for DATASET/train/CLASS. "
            "Label files are then ignored. Default: detected."
        },
    )
    image_directory: str | None = field(
        default=None,
        metadata={
            "help": "The directory with the images that a label file lists, absolute or relative to the dataset. "
            "Default: the dataset's directory."
        },
    )
    exact_class_names: bool = field(
        default=False,
        metadata={"help": "Take every label literally: Cat and cat are two classes, and -1 and 'cat,dog' are classes."},
    )
    holdout_fraction: float = field(
        default=0.2, metadata={"help": "The fraction of images to test on, if the dataset has no labeled test split."}
    )
    holdout_seed: int | None = field(
        default=None, metadata={"help": "The seed of the test holdout. Default: class_order_seed."}
    )
    holdout_strategy: str = field(
        default="content",
        metadata={
            "help": "content: hold out images by a hash of their content, and never score a training image. "
            "index: the per-class permutation of releases before 0.6.0, without duplicate detection.",
            "choices": HOLDOUT_STRATEGIES,
        },
    )
    validation_fraction: float = field(
        default=0.0,
        metadata={"help": "For tuning: hold out this fraction of the training images, and score on it, not the test."},
    )

    def __post_init__(self) -> None:
        check_choice("holdout_strategy", self.holdout_strategy, HOLDOUT_STRATEGIES)
        check_ranges(
            self,
            class_directory_depth=COUNT,
            holdout_fraction=_PROPER_FRACTION,
            holdout_seed=SEED,
            validation_fraction=BELOW_ONE,
        )
        self.task_column = self.task_column or None
        if self.task_column is not None and self.task_column in (self.image_column_name, self.label_column_name):
            raise InputError(
                f"task_column={self.task_column!r} is also the column of images or labels. "
                "Name another column, or set num_tasks to split by class."
            )

    def scores_on_validation(self) -> bool:
        """Return whether a run is scored on validation images instead of test images."""
        return bool(self.validation_fraction) or get_standard_split(self.eval_split_name or "") == VALIDATION

    def is_split_name(self, name: str) -> bool:
        """Return whether `name` is a standard spelling of a split, or a split that these settings select.

        Args:
            name: A directory name or a value of a split column.
        """
        return get_standard_split(name) in SPLIT_SPELLINGS or name in (self.train_split_name, self.eval_split_name)
