"""All settings of a continual run. `resolve_config` fills those that depend on the run or on the hardware."""

import copy
import os
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, fields
from typing import Any, Self

import numpy as np
import torch
from transformers import SchedulerType
from transformers.training_args import OptimizerNames

from hf_cflat.continual.checks import check_applicable_arguments
from hf_cflat.continual.setting_scopes import Scope, select_settings
from hf_cflat.data import AugmentationConfig, DataConfig, TaskSplitConfig
from hf_cflat.errors import InputError, wrap_errors
from hf_cflat.methods import METHODS, MethodConfig
from hf_cflat.models import PreprocessingConfig, scratch
from hf_cflat.trainer import CFlatTurboConfig
from hf_cflat.validation import COUNT, NON_NEGATIVE, POSITIVE, SEED, check_choice, check_ranges

DEFAULT_EPOCH_COUNT = 5.0
FIRST_TASK_SETTINGS: dict[str, Callable[[Any], float | list[int]]] = {
    **dict.fromkeys(("learning_rate", "head_learning_rate", "weight_decay", "num_train_epochs", "lean"), float),
    "lr_milestones": lambda epochs: [int(epoch) for epoch in epochs],
}


def _setting(default: object, help_text: str, **argparse_options: object) -> Any:
    return field(default=default, metadata={"help": help_text, **argparse_options})


@dataclass
class ContinualConfig(
    MethodConfig, AugmentationConfig, PreprocessingConfig, TaskSplitConfig, DataConfig, CFlatTurboConfig
):
    """`CFlatTurboConfig`, plus the model, the data and the method. Each field's `help` documents it.

    The config records which settings the caller gave. A resumed run takes the others from its run.json.
    """

    model_name_or_path: str = _setting(
        None, "Hub id (timm/... too) or directory of an image model, or scratch:resnet18, 32 or 34."
    )
    planned_tasks: int | None = _setting(
        None, "Tasks in all, for Turbo's schedule. Default: those of a train run, and 10 for learn."
    )
    save_minutes: float = _setting(10.0, "Also save a checkpoint after this much training without one.")
    hub_include_exemplars: bool | None = _setting(
        None, "Upload exemplars, which are training images. Default: only if the repo has them.", nargs="?", const=True
    )
    gradient_diagnostics: bool = _setting(False, "Record the gradients' drift, at four more passes every fifth step.")
    rule_from_task: int = _setting(0, "Tasks before this one, counted from 0, use the plain gradient.")
    schedule_by_epoch: bool = _setting(False, "Change the learning rate once an epoch. warmup_steps counts epochs.")
    lr_milestones: list[int] | None = _setting(None, "Epochs, counted from 0, that divide the learning rate by ten.")
    head_learning_rate: float | None = _setting(
        None, "The head's peak learning rate. Default: learning_rate if given, else estimated from the features."
    )
    decay_all_weights: bool = _setting(False, "Apply weight_decay to biases and normalization layers too.")
    coupled_weight_decay: bool = _setting(False, "Add weight_decay to the gradient, as L2: Adam instead of AdamW.")
    first_task: dict | str | None = _setting(
        None, f"Other values for the first task: {', '.join(FIRST_TASK_SETTINGS)}."
    )
    regression_dataset: str | None = _setting(None, "For learn: images of old classes, to score before and after.")
    max_accuracy_drop: float | None = _setting(
        None, "Fail with exit status 3, and push nothing, if the accuracy on regression_dataset falls by more points."
    )
    reference_dataset: str | None = _setting(
        None, "For learn on a classifier that was trained elsewhere: images of its classes, whose predictions to keep."
    )
    overwrite_output_dir: bool = _setting(
        False, "Delete the run in output_dir, and do not resume it. Other files stay."
    )

    # Inherited fields with other defaults.
    method: str = _setting(MethodConfig.method, f"One of {', '.join(sorted(METHODS))}, or your own.")
    push_to_hub: bool = _setting(False, "Upload each finished task to hub_model_id, as one commit and one tag.")
    hub_private_repo: bool = _setting(True, "Give false to create a public repo, or to push to one.")
    learning_rate: float = _setting(
        None, "The backbone's peak learning rate. Default: estimated for the checkpoint and the method."
    )
    num_train_epochs: float = _setting(
        None, f"Epochs of each task. Default: chosen by the default method, and {DEFAULT_EPOCH_COUNT:g} for the others."
    )
    lr_scheduler_type: SchedulerType | str = _setting("cosine", "The learning rate schedule within each task.")
    warmup_steps: float = _setting(0.1, "Warm-up steps of each task, or below 1 their fraction of its steps.")
    per_device_train_batch_size: int = _setting(32, "Training images per device and micro-batch.")
    per_device_eval_batch_size: int = _setting(64, "Test images per device and batch.")
    bf16: bool | None = _setting(None, "bf16 autocast. Default: on where it is faster.", nargs="?", const=True)  # type: ignore[assignment]
    dataloader_num_workers: int = _setting(None, "Workers that decode images. Default: the spare cores, up to 8.")
    logging_steps: float = _setting(10, "Steps between logs to report_to.")
    save_total_limit: int | None = _setting(2, "Checkpoints kept inside the task in progress.")

    _VALID_DICT_FIELDS = [*CFlatTurboConfig._VALID_DICT_FIELDS, "first_task"]  # noqa: RUF012

    def __new__(cls, *args: object, **kwargs: object) -> Self:
        """Record the arguments, since `__post_init__` cannot tell a given value from an equal default."""
        config = super().__new__(cls)
        defaults = {setting.name: setting.default for setting in fields(cls) if setting.init}
        arguments = dict(zip(defaults, args, strict=False)) | kwargs
        config._given_names = {name for name, value in arguments.items() if not value is defaults.get(name) is None}
        return config

    def __post_init__(self) -> None:
        self._given_names: set[str]
        if not self.model_name_or_path:
            raise InputError("model_name_or_path is not set. Give a model, such as google/vit-base-patch16-224.")
        for name in ("model_name_or_path", "dataset_name", "output_dir", "regression_dataset", "reference_dataset"):
            if getattr(self, name):
                setattr(self, name, os.path.expanduser(getattr(self, name)))  # noqa: PTH111
        for base in (MethodConfig, AugmentationConfig, PreprocessingConfig, TaskSplitConfig, DataConfig):
            base.__post_init__(self)
        check_applicable_arguments(self)
        self._check_ranges()
        self._initialize_training_arguments()
        if self.coupled_weight_decay and self.optim not in ("adamw_torch", "adamw_torch_fused", "sgd"):
            raise InputError(
                f"coupled_weight_decay does not apply to optim={OptimizerNames(self.optim).value!r}. "
                "Use adamw_torch, adamw_torch_fused or sgd."
            )
        self.hub_private_repo = self.hub_private_repo is not False
        with wrap_errors("Cannot read first_task", 'Write it as {"name": number}.', ValueError, TypeError):
            overrides = dict(self.first_task or {})  # type: ignore[arg-type]
            for name in overrides:
                check_choice("first_task", name, FIRST_TASK_SETTINGS)
            self.first_task = {name: FIRST_TASK_SETTINGS[name](value) for name, value in overrides.items()}
        self.for_task(0)._check_ranges()
        self._unset_values: dict[str, object] = {}
        self.mark_unset(setting.name for setting in fields(self) if setting.name not in self._given_names)

    def _initialize_training_arguments(self) -> None:
        # TrainingArguments selects the device and joins the process group here, and needs use_cpu for CPU ranks.
        self.use_cpu = self.use_cpu or not torch.accelerator.is_available()
        worker_count = self.dataloader_num_workers
        self.dataloader_num_workers = 1 if worker_count is None else worker_count  # Upstream validation needs a number.
        with wrap_errors("Bad training settings", "See `hf-cflat train --help-all`.", ValueError, TypeError, OSError):
            CFlatTurboConfig.__post_init__(self)
        self.dataloader_num_workers = worker_count
        if self.fsdp and self.world_size == 1:
            raise InputError("fsdp needs several processes. Run `accelerate launch scripts/train.py`, or omit it.")
        # With more, the Trainer would use DataParallel, whose replicas lack the modules that methods attach.
        self._n_gpu = min(self.n_gpu, 1)

    def _check_ranges(self) -> None:
        check_ranges(
            self,
            learning_rate=NON_NEGATIVE if self.head_learning_rate else POSITIVE,
            head_learning_rate=POSITIVE,
            weight_decay=NON_NEGATIVE,
            max_grad_norm=NON_NEGATIVE,
            num_train_epochs=POSITIVE,
            per_device_train_batch_size=COUNT,
            per_device_eval_batch_size=COUNT,
            gradient_accumulation_steps=COUNT,
            dataloader_num_workers=NON_NEGATIVE,
            lean=NON_NEGATIVE,
            rule_from_task=NON_NEGATIVE,
            planned_tasks=COUNT,
            save_minutes=POSITIVE,
            max_accuracy_drop=NON_NEGATIVE,
            seed=SEED,
            data_seed=SEED,
        )

    @property
    def is_from_scratch(self) -> bool:
        """Whether the model starts from random weights."""
        return self.model_name_or_path.startswith(scratch.PREFIX)

    def mark_unset(self, names: Iterable[str]) -> None:
        """Record that the caller did not choose the current values of some settings.

        Args:
            names: The settings' names.
        """
        self._unset_values |= {name: copy.deepcopy(getattr(self, name)) for name in names if name[0] != "_"}

    def get_given_settings(self) -> dict[str, Any]:
        """Return the settings that the caller passed to the constructor, or has assigned since."""
        values = {setting.name: getattr(self, setting.name) for setting in fields(self) if setting.init}
        return {name: value for name, value in values.items() if self._unset_values.get(name, ...) != value}

    def get_result_affecting_settings(self) -> dict[str, Any]:
        """Return the settings that can change a run's result, as JSON values."""
        return select_settings(self.to_dict(), Scope.AFFECTS_RESULT)

    def for_task(self, index: int) -> Self:
        """Return a copy for one task's trainer, with its own seeds, and with `first_task` and `rule_from_task` applied.

        Args:
            index: The task, counted from 0.
        """
        # Not dataclasses.replace: constructing arguments resets Accelerate's state for the process.
        args = copy.copy(self)
        args.push_to_hub = False  # The learner pushes tasks. The trainer must not push checkpoints.
        args.seed = _derive_seed(self.seed, index)
        args.data_seed = _derive_seed(self.seed if self.data_seed is None else self.data_seed, index)
        if index < self.rule_from_task:
            args.rule = "none"
        if index == 0:
            vars(args).update(self.first_task)  # type: ignore[arg-type]
        return args


def _derive_seed(seed: int, task_index: int) -> int:
    return int(np.random.SeedSequence([seed, task_index]).generate_state(1)[0])
