"""LoRA for the duration of one task."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import nn

from hf_cflat.errors import InputError
from hf_cflat.models.backbone import Backbone


def find_lora_targets(backbone: Backbone) -> list[str]:
    """Return the names of all linear layers.

    Args:
        backbone: The module to adapt.

    Raises:
        InputError: If it has no linear layer.
    """
    names = [name for name, module in backbone.named_modules() if isinstance(module, nn.Linear)]
    if not names:
        raise InputError("LoRA adapts linear layers, and this backbone has none. Leave lora_rank out, or use a ViT.")
    return names


@contextmanager
def apply_lora(backbone: Backbone, rank: int, seed: int) -> Iterator[None]:
    """Train only low-rank updates of the backbone's linear layers inside the block, and merge them afterwards.

    Args:
        backbone: The module to adapt, in place.
        rank: The rank of each update.
        seed: Initializes the updates.
    """
    # peft is slow to import, and seldom needed.
    from peft import LoraConfig, LoraModel

    from hf_cflat.models.lora_layer import LoraLinear

    trainable_weights = [weight for weight in backbone.parameters() if weight.requires_grad]
    target_names = find_lora_targets(backbone)
    torch.manual_seed(seed)
    tuner = LoraModel(backbone, LoraConfig(r=rank, lora_alpha=rank, target_modules=target_names), "default")
    for name in target_names:
        backbone.get_submodule(name).__class__ = LoraLinear
    yield
    tuner.merge_and_unload()
    for weight in trainable_weights:
        weight.requires_grad_(True)
