"""A ViT's embeddings as matrix products, which a GPU computes faster than the equivalent convolution and resampling."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import linear

from hf_cflat.patching import Patch, patch_attributes


def get_embedding_patches(network: nn.Module) -> list[Patch]:
    """Return the patches for the patch projection, and for DINOv2's resampling of its position embeddings.

    Args:
        network: A ViT or DINOv2 classifier, of transformers or timm.
    """
    patches: list[Patch] = []
    for module in network.modules():
        if _is_patch_projection(module):
            patches.append((module, {"_conv_forward": _project_patches}))
        elif type(module).__name__ == "Dinov2Embeddings":
            patches.append((module, {"interpolate_pos_encoding": partial(_resample_positions, module, {})}))
    return patches


def _is_patch_projection(module: nn.Module) -> bool:
    if type(module) is not nn.Conv2d:
        return False
    return (module.stride, module.padding, module.dilation, module.groups) == (module.kernel_size, (0, 0), (1, 1), 1)


def _project_patches(pixel_values: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    height, width = weight.shape[2:]
    patches = pixel_values.unfold(2, height, height).unfold(3, width, width).movedim(1, 3)
    return linear(patches.flatten(3), weight.flatten(1), bias).movedim(3, 1)


def _resample_positions(module: Any, matrices: dict[tuple, Tensor], tokens: Tensor, height: int, width: int) -> Tensor:
    """Return the resampled position embeddings. Resampling is linear, so its result for the identity is its matrix."""
    positions = module.position_embeddings
    key = height, width, positions.device, positions.dtype  # A copy of the model keeps the patch, and may be moved.
    with torch.autocast(positions.device.type, enabled=False):
        if key not in matrices:
            with torch.inference_mode(False):  # Backward cannot save an inference tensor.
                identity = torch.eye(positions.shape[1], dtype=positions.dtype, device=positions.device)[None]
                placeholder_tokens = identity.new_empty(0, tokens.shape[1], positions.shape[1])
                with patch_attributes(module, position_embeddings=identity):
                    matrices[key] = type(module).interpolate_pos_encoding(module, placeholder_tokens, height, width)
        return matrices[key] @ positions
