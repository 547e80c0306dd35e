"""Compiling a task's model. One block of a ViT is compiled once, and then serves every block, pass and task."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from accelerate.utils import DynamoBackend, TorchDynamoPlugin

from hf_cflat.models import Classifier
from hf_cflat.patching import patch_attributes


@contextmanager
def compile_model(model: Classifier, plugin: TorchDynamoPlugin) -> Iterator[None]:
    """Apply `torch_compile` inside the block: to one block of a ViT, and otherwise through Accelerate to the model.

    Args:
        model: The model to train.
        plugin: Accelerate's compiler settings.
    """
    transformer = model.backbone.transformer
    # Each block has its own drop path rate, and so would need its own compilation.
    has_drop_path = any(getattr(module, "drop_prob", 0) for module in model.modules())
    if transformer is None or has_drop_path or plugin.mode not in (None, "default"):
        yield
        # Each task has other shapes, and a few tasks would exceed the compiler's recompilation limit.
        torch.compiler.reset()
        return
    compiled = torch.compile(transformer.layout.forward_block, **plugin.to_kwargs())
    with (
        patch_attributes(transformer, compiled_forward_block=compiled),
        patch_attributes(plugin, backend=DynamoBackend.NO),
    ):
        yield
