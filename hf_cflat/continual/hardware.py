"""Defaults that depend on the hardware."""

import os

import psutil
import torch
from transformers import TrainingArguments

from hf_cflat.compat import get_cpu_capabilities

MAX_DEFAULT_WORKER_COUNT = 8


def is_bf16_faster(use_cpu: bool) -> bool:
    """Return whether the device multiplies in bf16 natively. Emulated bf16 is slower than fp32.

    Args:
        use_cpu: Whether the model runs on the CPU.
    """
    if use_cpu:
        capabilities = get_cpu_capabilities()
        return bool(capabilities.get("avx512_bf16") or capabilities.get("amx_bf16"))
    return torch.cuda.is_available() and torch.cuda.is_bf16_supported(including_emulation=False)


def get_cores_per_rank() -> int:
    """Return this rank's share of the physical cores that the process may run on, which is at least 1."""
    core_count = psutil.cpu_count(logical=False) or 1
    if hasattr(os, "sched_getaffinity"):
        core_count = min(core_count, len(os.sched_getaffinity(0)))
    return max(core_count // int(os.environ.get("LOCAL_WORLD_SIZE", 1)), 1)


def get_default_worker_count(use_cpu: bool) -> int:
    """Return the default `dataloader_num_workers`: the spare cores of one rank.

    Args:
        use_cpu: Whether the model runs on the CPU, where it needs every core.
    """
    return 0 if use_cpu else min(MAX_DEFAULT_WORKER_COUNT, get_cores_per_rank() - 1)


def describe_hardware(args: TrainingArguments) -> str:
    """Return the rank count and the device name, such as "2 × NVIDIA H100".

    Args:
        args: The arguments that selected the device.
    """
    if args.device.type == "cpu":
        name = f"{get_cpu_capabilities().get('cpu_name', 'CPU')}, {torch.get_num_threads()} threads"
    else:
        name = torch.cuda.get_device_name(args.device) if args.device.type == "cuda" else args.device.type
    return f"{args.world_size} × {name}"
