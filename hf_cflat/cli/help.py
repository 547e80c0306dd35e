"""Which of the settings of `train` each subcommand shows in `--help`, and which it rejects or ignores."""

from collections.abc import Sequence
from dataclasses import fields

from hf_cflat.continual.checks import INAPPLICABLE_ARGUMENTS
from hf_cflat.continual.config import ContinualConfig
from hf_cflat.continual.old_data import OLD_DATA_SETTINGS
from hf_cflat.data import DataConfig
from hf_cflat.settings.parser import HelpLayout
from hf_cflat.trainer.config import UNSUPPORTED_ARGUMENTS, UNSUPPORTED_OPTIMIZERS

_ALWAYS_REJECTED = (*INAPPLICABLE_ARGUMENTS, *UNSUPPORTED_ARGUMENTS)
_REJECTED_CHOICES = {"optim": UNSUPPORTED_OPTIMIZERS, "save_strategy": ("best",)}
_LEARN_ONLY = (*OLD_DATA_SETTINGS, "max_accuracy_drop")

_TASKS = ("num_tasks", "classes_per_task", "first_task_classes", "class_order", "task_column")
_COLUMNS = ("image_column_name", "label_column_name", "eval_split_name")
_SUBSETS = ("max_train_samples_per_class", "max_eval_samples_per_class")
_TRAINING = ("rule", "rho", "learning_rate", "num_train_epochs", "per_device_train_batch_size", "memory_size")
_DEVICE = ("bf16", "use_cpu")
_OUTPUT = ("overwrite_output_dir", "push_to_hub", "hub_model_id")

_COMMON_SETTINGS = {
    "train": ("config", *_TASKS, "method", *_TRAINING, "image_size", "seed", *_COLUMNS, *_SUBSETS, *_DEVICE, *_OUTPUT),
    "learn": ("config", "revision", *_LEARN_ONLY, "num_tasks", *_TRAINING, *_COLUMNS, *_DEVICE, *_OUTPUT),
    "evaluate": ("revision", *_COLUMNS, "max_eval_samples_per_class", "per_device_eval_batch_size", *_DEVICE),
    "flatness": ("revision", "output_dir", "rho", "seed", *_COLUMNS, "use_cpu"),
    "study": ("model_name_or_path", "dataset_name", "image_size", *_SUBSETS, "validation_fraction", *_DEVICE),
}
_REJECTED_SETTINGS = {
    "train": _LEARN_ONLY,
    "study": (*_LEARN_ONLY, "seed", "overwrite_output_dir", "push_to_hub", "fsdp"),
}
# These commands train nothing. They read the dataset's settings, their common ones, and these.
_OTHER_APPLICABLE_SETTINGS = {
    "evaluate": (
        *("class_order_seed", "fp16", "tf32", "dataloader_num_workers", "dataloader_prefetch_factor"),
        *("dataloader_pin_memory", "dataloader_multiprocessing_context", "ddp_backend", "ddp_timeout"),
    ),
    "flatness": ("class_order_seed", "tf32"),
}

_RUN_HELP = {
    "output_dir": "The run's directory. A repeated command resumes the run in it.",
    "seed": "Seed of the initialization, the batches and the augmentation.",
    "save_strategy": "When to save checkpoints inside a task.",
    "use_cpu": "Use the CPU even if there is a GPU.",
}
_SAVED_TASK_HELP = {"model_name_or_path": "A task directory or a Hub repo."}
_COMMAND_HELP = {
    "learn": {"model_name_or_path": "A task directory or a Hub repo, or any image classifier."},
    "evaluate": _SAVED_TASK_HELP,
    "flatness": _SAVED_TASK_HELP
    | {"output_dir": "The run in which to save the metrics. Default: the task's.", "seed": "Seed of the measurement."},
    "study": {"output_dir": "The study's directory. A repeated command resumes the study in it."},
}


def build_help_layout(command: str, required: Sequence[str], own_settings: Sequence[str] = ()) -> HelpLayout:
    """Return the layout of a subcommand's help.

    Args:
        command: The subcommand's name.
        required: The settings that must be given.
        own_settings: Those that no other subcommand has. `--help` shows them all.
    """
    common = (*own_settings, *_COMMON_SETTINGS[command])
    hidden = {*_ALWAYS_REJECTED, *_REJECTED_SETTINGS.get(command, ())}
    if command in _OTHER_APPLICABLE_SETTINGS:
        unrelated = {setting.name for setting in {*fields(ContinualConfig)} - {*fields(DataConfig)}}
        hidden |= unrelated.difference(required, common, _OTHER_APPLICABLE_SETTINGS[command])
    return HelpLayout(
        required=required,
        common=common,
        hidden=hidden,
        rejected_choices=_REJECTED_CHOICES,
        help_texts=_RUN_HELP | _COMMAND_HELP.get(command, {}),
    )
