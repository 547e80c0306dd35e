"""A faster forward for the user's own ViT, which is patched for the duration of one step."""

import logging
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor

from hf_cflat.patching import Patch, apply_patches, find_image_classifier, has_custom_modules, has_hooks
from hf_cflat.vit.attention import get_eager_attention_patches
from hf_cflat.vit.embeddings import get_embedding_patches
from hf_cflat.vit.layouts import CLS_ROW, LAYOUTS
from hf_cflat.vit.linear import FastLinear, find_slow_linears

MAX_EAGER_ATTENTION_IMAGE_SIZE = 384
"""The memory of eager attention grows with the fourth power of the image's side."""

logger = logging.getLogger("hf_cflat")


def is_close(actual: Tensor, expected: Tensor) -> bool:
    """Return whether two results are equal up to fp32 rounding.

    Args:
        actual: The result to check.
        expected: The reference, whose norm scales the tolerance.
    """
    return bool((actual - expected).norm() <= 1e-4 * expected.norm())


class ViTFastPath:
    """Patches for a loss that reads only the logits. A model with hooks or custom modules is not patched.

    Args:
        model: Any model, optionally wrapped by PEFT.
        is_bf16: Whether the forward runs under bf16 autocast.
    """

    def __init__(self, model: Any, is_bf16: bool) -> None:
        self.network = find_image_classifier(model)
        self.is_bf16 = is_bf16
        self._patches: list[Patch] | None = None

    @contextmanager
    def apply(self, batch: Mapping[str, Any]) -> Iterator[None]:
        """Patch the model inside the block.

        Args:
            batch: The model's inputs. Any key but `pixel_values` and `labels` disables the patches.
        """
        patches: list[Patch] = []
        if batch.keys() <= {"pixel_values", "labels"} and self._is_unmodified_vit():
            if self._patches is None:
                self._patches = self._select_patches(batch["pixel_values"])
                if self._patches:
                    name = type(self.network).__name__
                    logger.info(f"Using the ViT fast path for {name}. Set vit_fast_path=False to disable it.")
            patches = self._patches
        with apply_patches(patches):
            yield

    def _is_unmodified_vit(self) -> bool:
        network = self.network
        if network is None or network.config.model_type not in LAYOUTS:
            return False
        modules = list(network.modules())
        return not (has_custom_modules(modules) or has_hooks(modules))

    def _select_patches(self, pixel_values: Tensor) -> list[Patch]:
        patches = self._get_cls_only_patches(pixel_values)
        if not pixel_values.is_cpu:
            patches += get_embedding_patches(self.network)
        elif not self.is_bf16:
            for layer in find_slow_linears(self.network):
                patches.append((layer, {"forward": partial(FastLinear.forward, layer)}))  # type: ignore[arg-type]
        elif pixel_values.shape[-1] <= MAX_EAGER_ATTENTION_IMAGE_SIZE:
            patches += get_eager_attention_patches(self.network)
        return patches

    @torch.no_grad()
    def _get_cls_only_patches(self, pixel_values: Tensor) -> list[Patch]:
        """Let the last block compute only the CLS row, if one image shows that the head's input stays the same."""
        layout = LAYOUTS[self.network.config.model_type]
        # Many timm networks have other submodules, and run unpatched.
        with suppress(AttributeError, TypeError, RuntimeError, IndexError):
            block = self.network.get_submodule(layout.blocks)[-1]
            patches: list[Patch] = [
                (block, {"forward": lambda tokens, *_, **__: layout.forward_block(block, tokens, CLS_ROW)[1]})
            ]
            compute_features = partial(self._compute_features, pixel_values[:1])
            is_applicable = layout.read_rows == CLS_ROW and layout.covers(block)
            if is_applicable and is_close(compute_features(patches), compute_features([])):
                return patches
        return []

    def _compute_features(self, pixel_values: Tensor, patches: list[Patch]) -> Tensor:
        """Return the head's input, in fp32 and eval mode. The logits of a zero head would always agree."""
        network = self.network
        head = network.timm_model.get_classifier() if hasattr(network, "timm_model") else network.classifier
        head_inputs: list[Tensor] = []
        eval_patches: list[Patch] = [(module, {"training": False}) for module in network.modules()]
        with (
            apply_patches(eval_patches + patches),
            head.register_forward_pre_hook(lambda _, inputs: head_inputs.append(inputs[0])),
        ):
            type(network).forward(network, pixel_values)  # Accelerate has wrapped the instance's forward in autocast.
        return head_inputs[0]
