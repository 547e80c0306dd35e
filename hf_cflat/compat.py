"""Version checks and upstream workarounds. Each has a test in tests/test_compat.py that fails once it is not needed."""

import inspect
import platform
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
import transformers
from accelerate.utils import extract_model_from_parallel
from torch import nn
from transformers import PreTrainedModel
from transformers.utils import import_utils

from hf_cflat.patching import patch_attributes

# Features that older releases lack

HAS_ACTIVATION_CHECKPOINTING = hasattr(transformers.TrainingArguments, "activation_checkpointing")
"""transformers 5.23 renamed `gradient_checkpointing` to `activation_checkpointing`."""

if TYPE_CHECKING or HAS_ACTIVATION_CHECKPOINTING:
    from transformers import TrainingArguments as TrainingArguments
else:

    @dataclass
    class TrainingArguments(transformers.TrainingArguments):
        """`transformers.TrainingArguments` with the `activation_checkpointing` fields of later releases."""

        activation_checkpointing: bool | None = field(
            default=None,
            metadata={"help": "Recompute activations in backward to save memory.", "nargs": "?", "const": True},
        )
        activation_checkpointing_kwargs: dict[str, Any] | str | None = field(
            default=None, metadata={"help": "Keyword arguments for torch.utils.checkpoint.checkpoint."}
        )

        def __post_init__(self) -> None:
            if self.activation_checkpointing is not None:
                self.gradient_checkpointing = self.activation_checkpointing
            if self.activation_checkpointing_kwargs is not None:
                self.gradient_checkpointing_kwargs = self.activation_checkpointing_kwargs
            super().__post_init__()
            self.activation_checkpointing = self.gradient_checkpointing
            self.activation_checkpointing_kwargs = self.gradient_checkpointing_kwargs


class ActivationCheckpointingMixin:
    """For a module that defines `activation_checkpointing_enable`. Trainers before 5.23 call the older name."""

    def gradient_checkpointing_enable(self: Any, gradient_checkpointing_kwargs: dict | None, **options: Any) -> None:
        """Call `activation_checkpointing_enable`.

        Args:
            gradient_checkpointing_kwargs: Passed on as `activation_checkpointing_kwargs`.
            **options: Passed on unchanged.
        """
        self.activation_checkpointing_enable(activation_checkpointing_kwargs=gradient_checkpointing_kwargs, **options)


def enable_activation_checkpointing(
    model: Any, activation_checkpointing_kwargs: dict | None = None, **options: Any
) -> None:
    """Call `model.activation_checkpointing_enable`, or its equivalent before transformers 5.23.

    Args:
        model: A `PreTrainedModel`.
        activation_checkpointing_kwargs: Keyword arguments for `torch.utils.checkpoint.checkpoint`.
        **options: The method's other keyword arguments, such as `every_n_layers`.
    """
    if HAS_ACTIVATION_CHECKPOINTING:
        model.activation_checkpointing_enable(activation_checkpointing_kwargs, **options)
    else:
        model.gradient_checkpointing_enable(activation_checkpointing_kwargs, **options)


def uses_recomputation(args: transformers.TrainingArguments, model: torch.nn.Module) -> bool:
    """Return whether activation checkpointing is enabled, in `args` or on a transformers or timm model itself.

    Args:
        args: A trainer's arguments. Before transformers 5.23, the setting is `gradient_checkpointing`.
        model: The trainer's model.
    """
    is_requested = args.activation_checkpointing if HAS_ACTIVATION_CHECKPOINTING else args.gradient_checkpointing
    flags = ("activation_checkpointing", "gradient_checkpointing", "grad_checkpointing")
    return bool(is_requested) or any(vars(module).get(flag) for module in model.modules() for flag in flags)


def is_loss_scaled_for_accumulation(trainer: transformers.Trainer) -> bool:
    """Return `trainer.loss_is_scaled_for_ga`, which has no default before transformers 5.19.

    Args:
        trainer: A trainer whose class or instance may set the attribute.
    """
    return bool(getattr(trainer, "loss_is_scaled_for_ga", None))


def get_qkv_projections(attention: Any) -> list[nn.Linear] | None:
    """Return the query, key and value layers, or None for DINOv2 before transformers 5.18, which nests them.

    Args:
        attention: The attention module of a ViT or DINOv2 block from transformers.
    """
    return [attention.q_proj, attention.k_proj, attention.v_proj] if hasattr(attention, "q_proj") else None


def flatten_attention(attention: Any) -> Any:
    """Return the attention module, or for DINOv2 before transformers 5.18 its nested layers under their later names.

    Args:
        attention: The attention module of a ViT or DINOv2 block from transformers.
    """
    if get_qkv_projections(attention):
        return attention
    nested = attention.attention
    layers = {"q_proj": nested.query, "k_proj": nested.key, "v_proj": nested.value, "o_proj": attention.output.dense}
    return SimpleNamespace(**layers, head_dim=nested.attention_head_size)


def get_timm_processor_config(processor: object) -> dict[str, Any]:
    """Return the entries of config.json from which transformers 5.17 builds timm's image processor.

    5.27 also reads preprocessor_config.json. Any release may load a task, so the entries are always written.

    Args:
        processor: A model's image processor. One that is not timm's needs no entries.
    """
    if not hasattr(processor, "data_config"):
        return {}
    return {"image_processor_type": type(processor).__name__, "pretrained_cfg": processor.data_config}


def get_cpu_capabilities() -> dict[str, Any]:
    """Return `torch.cpu.get_capabilities()`. Before torch 2.11, return `cpu_name`, `avx512_bf16` and `amx_bf16`."""
    if hasattr(torch.cpu, "get_capabilities"):
        return dict(torch.cpu.get_capabilities())
    cpu_name = platform.processor() or "CPU"
    with suppress(OSError, IndexError):
        cpu_name = Path("/proc/cpuinfo").read_text().split("model name")[1].splitlines()[0].strip("\t :")
    return {
        "cpu_name": cpu_name,
        "avx512_bf16": torch.cpu._is_avx512_bf16_supported(),
        "amx_bf16": torch.cpu._is_amx_tile_supported(),
    }


@contextmanager
def disable_tf32() -> Iterator[None]:
    """Run CUDA convolutions and matrix products in full fp32. torch 2.9 replaced `allow_tf32` by `fp32_precision`."""
    backends: Any = torch.backends
    settings: list[tuple[Any, str, object]]
    if hasattr(backends.cudnn, "conv"):
        settings = [(backend, "fp32_precision", "ieee") for backend in (backends.cudnn.conv, backends.cuda.matmul)]
    else:
        settings = [(backend, "allow_tf32", False) for backend in (backends.cudnn, backends.cuda.matmul)]
    with ExitStack() as stack:
        for backend, name, value in settings:
            stack.callback(setattr, backend, name, getattr(backend, name))
            setattr(backend, name, value)
        yield


def get_eigsh_seed_options(generator: np.random.Generator) -> dict[str, Any]:
    """Return the options that seed the restart vectors of SciPy's `eigsh`. Before SciPy 1.17, ARPACK seeds itself.

    Args:
        generator: The source of the vectors.
    """
    from scipy.sparse.linalg import eigsh

    return {"rng": generator} if "rng" in inspect.signature(eigsh).parameters else {}


# Workarounds for upstream behavior

NO_HUB_KERNELS: dict[str, Any] = {"use_kernels": False}
"""Options for `from_pretrained`. Recent releases otherwise download kernels from the Hub, and fail offline."""


def keep_weight_names(model: nn.Module) -> AbstractContextManager[None]:
    """Return a context in which `model.save_pretrained` writes the names of `model.state_dict()`.

    By default it writes legacy names, which `Trainer` skips when it resumes or loads the best model.

    Args:
        model: The model that the trainer saves.
    """
    if not isinstance(model, PreTrainedModel):
        return nullcontext()
    return patch_attributes(model, save_pretrained=partial(model.save_pretrained, save_original_format=False))


def reset_accelerate_preparation(model: nn.Module) -> None:
    """Remove Accelerate's autocast wrapper and its flag, with which it applies neither DDP nor another precision.

    Args:
        model: A model that an `Accelerator` may have prepared, even for evaluation only.
    """
    extract_model_from_parallel(model, keep_fp32_wrapper=False)
    vars(model).pop("_is_accelerate_prepared", None)


def mark_step_skipped(optimizer: Any) -> None:
    """Set `optimizer.step_was_skipped`, which Accelerate leaves false when a fused optimizer skips an overflow.

    Args:
        optimizer: The `AcceleratedOptimizer`, after its `step`.
    """
    optimizer._is_overflow = True


def remove_cpu_device_index(args: transformers.TrainingArguments) -> AbstractContextManager[None]:
    """Return a context in which `args.device` is "cpu", and not the "cpu:0" of a rank.

    Before transformers 5.18, `Trainer` passes it to `torch.load` for the optimizer state, which rejects an index.

    Args:
        args: The arguments of the trainer that is about to resume.
    """
    return patch_attributes(args, _setup_devices=torch.device("cpu")) if args.device.type == "cpu" else nullcontext()


def hide_image_embeddings(model: nn.Module) -> AbstractContextManager[None]:
    """Return a context in which an image model reports no input embeddings.

    Accelerate's FSDP2 shards a ViT's embedding module and then `get_input_embeddings()`, a part of it, which fails.

    Args:
        model: The model that Accelerate is about to shard.
    """
    if getattr(model, "main_input_name", None) != "pixel_values":
        return nullcontext()
    return patch_attributes(model, get_input_embeddings=lambda: None)


def hide_stream_capture() -> AbstractContextManager[None]:
    """Return a context in which transformers does not detect that a CUDA graph is being captured.

    Release 5.17 then builds an attention mask of all ones, and so selects another kernel than in an eager pass.
    """
    return patch_attributes(import_utils, is_cuda_stream_capturing=lambda: False)
