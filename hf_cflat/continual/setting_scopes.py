"""How far each setting of `ContinualConfig` reaches: to a run's result, to later tasks, or to neither."""

from collections.abc import Mapping
from enum import Flag, auto
from typing import TypeVar

from hf_cflat.compat import TrainingArguments

Value = TypeVar("Value")


class Scope(Flag):
    """The properties of a setting. One with none of them, such as `logging_steps`, may change at any time."""

    AFFECTS_RESULT = auto()
    """run.json stores it, and a resumed run must have the same value."""
    INHERITED = auto()
    """learner.json stores it, and `learn` defaults to it. It must name no file, repository or program to use."""
    IMMUTABLE = auto()
    """It is built into the saved model, so `learn` cannot change it."""
    PER_DATASET = auto()
    """It applies to one dataset's run, so a learner resets it for the next."""


_TRAINING = Scope.AFFECTS_RESULT | Scope.INHERITED

# A field of TrainingArguments that is not listed has no scope. Any other field has _TRAINING.
_SETTINGS_BY_SCOPE = {
    _TRAINING: """
        per_device_train_batch_size gradient_accumulation_steps num_train_epochs max_steps seed data_seed
        learning_rate lr_scheduler_type lr_scheduler_kwargs warmup_steps max_grad_norm label_smoothing_factor
        optim optim_args weight_decay adam_beta1 adam_beta2 adam_epsilon dataloader_drop_last bf16
    """,
    _TRAINING | Scope.IMMUTABLE: "model_name_or_path image_size test_crop_fraction normalize_images",
    Scope.AFFECTS_RESULT: """
        fp16 tf32 full_determinism torch_compile torch_compile_backend torch_compile_mode use_liger_kernel
        optim_target_modules accelerator_config dataloader_in_order holdout_strategy
        regression_dataset max_accuracy_drop reference_dataset
    """,
    Scope.AFFECTS_RESULT | Scope.PER_DATASET: """
        num_tasks classes_per_task first_task_classes class_order task_order merge_tasks
    """,
    # A run compares the data itself, by its digest.
    Scope.PER_DATASET: "dataset_name dataset_config_name class_directory_depth image_directory overwrite_output_dir",
    Scope(0): "save_minutes hub_include_exemplars gradient_diagnostics vit_fast_path cuda_graphs",
}
_SCOPES = dict.fromkeys(TrainingArguments.__dataclass_fields__, Scope(0)) | {
    name: scope for scope, names in _SETTINGS_BY_SCOPE.items() for name in names.split()
}


def has_scope(name: str, scope: Scope) -> bool:
    """Return whether a setting has a scope.

    Args:
        name: A field of `ContinualConfig`.
        scope: The scope to test for.
    """
    return scope in _SCOPES.get(name, _TRAINING)


def select_settings(settings: Mapping[str, Value], scope: Scope) -> dict[str, Value]:
    """Return the settings that have a scope.

    Args:
        settings: Values of `ContinualConfig`'s fields, by name.
        scope: The scope to select.
    """
    return {name: value for name, value in settings.items() if has_scope(name, scope)}
