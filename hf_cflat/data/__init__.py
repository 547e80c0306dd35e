"""Dataset loading, task splits, image decoding and the training input pipeline."""

from hf_cflat.data.augmentation import AugmentationConfig, Augmenter
from hf_cflat.data.chunks import in_chunks
from hf_cflat.data.columns import read_split
from hf_cflat.data.config import DataConfig
from hf_cflat.data.evaluation_sets import EvaluationSets, select_evaluation_sets
from hf_cflat.data.files import find_image_files
from hf_cflat.data.image_codec import open_image
from hf_cflat.data.images import LabeledImages
from hf_cflat.data.loading import Data, read_test, read_train_and_test, read_with_inherited_fallback
from hf_cflat.data.sampler import StepSampler
from hf_cflat.data.splits import Split
from hf_cflat.data.tasks import Task, TaskSplitConfig, split_into_tasks

__all__ = [
    "AugmentationConfig",
    "Augmenter",
    "Data",
    "DataConfig",
    "EvaluationSets",
    "LabeledImages",
    "Split",
    "StepSampler",
    "Task",
    "TaskSplitConfig",
    "find_image_files",
    "in_chunks",
    "open_image",
    "read_split",
    "read_test",
    "read_train_and_test",
    "read_with_inherited_fallback",
    "select_evaluation_sets",
    "split_into_tasks",
]
