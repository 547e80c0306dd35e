"""The trainer's settings, and the validation of the upstream settings that it does not support."""

import re
from dataclasses import dataclass, field, fields

from accelerate import FullyShardedDataParallelPlugin
from accelerate.utils import parse_flag_from_env
from torch.distributed.fsdp import CPUOffloadPolicy
from transformers import TrainingArguments

from hf_cflat import compat
from hf_cflat.errors import InputError
from hf_cflat.optim import RuleConfig

UNSUPPORTED_OPTIMIZERS = ("lomo", "adalomo")
UNSUPPORTED_ARGUMENTS = ("deepspeed", "parallelism_config", "enable_jit_checkpoint")
"""The settings that `validate_supported_arguments` rejects, whatever their value."""


@dataclass
class CFlatTurboConfig(RuleConfig, compat.TrainingArguments):
    """`TrainingArguments`, plus the fields of `RuleConfig`. Each field is documented by its `help`."""

    vit_fast_path: bool = field(
        default=True,
        metadata={"help": "Patch a ViT during training with an equivalent, faster forward."},
    )
    cuda_graphs: bool = field(
        default=True,
        metadata={"help": "On one GPU, replay an unmodified image model's passes as CUDA graphs."},
    )

    def __post_init__(self) -> None:
        RuleConfig.__post_init__(self)
        # Before the upstream checks, which would ask the user to install DeepSpeed.
        validate_supported_arguments(self)
        compat.TrainingArguments.__post_init__(self)


def get_rule_config(args: TrainingArguments) -> RuleConfig:
    """Return the rule's settings.

    Args:
        args: A `CFlatTurboConfig`, or plain `TrainingArguments`, which get the defaults.
    """
    if isinstance(args, RuleConfig):
        return RuleConfig(**{setting.name: getattr(args, setting.name) for setting in fields(RuleConfig)})
    return RuleConfig()


def validate_supported_arguments(args: TrainingArguments) -> None:
    """Reject the settings that are incompatible with several passes per step.

    Args:
        args: The trainer's arguments.

    Raises:
        InputError: A setting is not supported.
    """
    if args.deepspeed or parse_flag_from_env("ACCELERATE_USE_DEEPSPEED"):
        raise InputError(
            "DeepSpeed updates the weights inside backward, so a step cannot take several passes. "
            "Remove the deepspeed setting and use DDP."
        )
    if args.optim in UNSUPPORTED_OPTIMIZERS:
        raise InputError(
            "LOMO and AdaLOMO update the weights inside backward, so a step cannot take several passes. "
            "Choose another optim."
        )
    if args.parallelism_config or parse_flag_from_env("ACCELERATE_USE_PARALLELISM_CONFIG"):
        raise InputError("parallelism_config is not supported: the rules need data parallelism. Use DDP or FSDP2.")
    if args.enable_jit_checkpoint:
        raise InputError(
            "enable_jit_checkpoint can save in the middle of a step, which cannot be resumed. "
            "Remove it: SIGTERM saves a checkpoint without it."
        )


def validate_fsdp_plugin(args: TrainingArguments, plugin: FullyShardedDataParallelPlugin) -> None:
    """Reject the FSDP settings that the rules do not support.

    Args:
        args: The trainer's arguments.
        plugin: Accelerate's plugin, which merges the settings of `args` and of the launcher.

    Raises:
        InputError: A setting is not supported.
    """
    if plugin.fsdp_version != 2:
        raise InputError("FSDP1 flattens the weights, but the rules keep state per weight. Set fsdp_version to 2.")
    if isinstance(plugin.cpu_offload, CPUOffloadPolicy):
        raise InputError("FSDP's CPU offload would transfer the weights in every pass. Disable it.")
    if args.optim == "sgd" and not re.search(r"momentum=[0.]*[1-9]", args.optim_args or ""):
        raise InputError("PyTorch cannot resume a sharded SGD that has no momentum. Set optim_args to momentum=0.9.")
