"""FSDP2 for the duration of one task."""

from collections.abc import Iterator
from contextlib import contextmanager
from copy import deepcopy

import torch
from accelerate import FullyShardedDataParallelPlugin

from hf_cflat.models import Classifier
from hf_cflat.optim.vectors import gather_full_tensor


@contextmanager
def create_sharded_copy(model: Classifier, plugin: FullyShardedDataParallelPlugin) -> Iterator[Classifier]:
    """Yield a copy to train, whose trainable weights Accelerate shards as one unit, and then copy its values back.

    Methods call a block's submodules directly, which would bypass the hooks of a unit for each block. FSDP cannot be
    removed from a model, and methods need an unsharded one between tasks.

    Args:
        model: The unsharded model. The copy shares its frozen weights.
        plugin: Accelerate's FSDP settings, which this function modifies.
    """
    frozen_weights = {id(weight): weight for weight in model.parameters() if not weight.requires_grad}
    model_copy = deepcopy(model, dict(frozen_weights))
    for weight in model_copy.parameters():
        if weight.requires_grad:
            weight.data = torch.atleast_1d(weight.data)  # FSDP cannot shard a scalar.
    # FSDP warns about an output that is a view, as a ViT's features are of its tokens.
    model_copy.register_forward_hook(lambda _, __, output: output._replace(features=output.features.clone()))
    plugin.ignored_modules = [
        module for module in model_copy.modules() if all(id(weight) in frozen_weights for weight in module.parameters())
    ]
    plugin.auto_wrap_policy = None
    plugin.activation_checkpointing = False
    plugin.cpu_ram_efficient_loading = False
    plugin.mixed_precision_policy = None  # The trainer uses autocast instead, which leaves the heads in fp32.
    yield model_copy
    for destination, trained in zip(model.state_dict().values(), model_copy.state_dict().values(), strict=True):
        destination.copy_(gather_full_tensor(trained).view_as(destination))
