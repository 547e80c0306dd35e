"""Adapters in the form of AdaptFormer (Chen et al., NeurIPS 2022): a small bottleneck parallel to each block's MLP."""

import math

import torch
from torch import Tensor, nn

from hf_cflat.models.heads import create_uniform_parameter
from hf_cflat.models.transformer import Transformer

SCALE = 0.1
DROPOUT = 0.1


class Adapter(nn.Module):
    """A bottleneck MLP whose output is initially zero.

    Args:
        width: The width of the tokens.
        bottleneck_width: The width of the hidden layer.
        generator: The source of the down projection's weights.
    """

    def __init__(self, width: int, bottleneck_width: int, generator: torch.Generator) -> None:
        super().__init__()
        self.down, self.up = nn.Linear(width, bottleneck_width), nn.Linear(bottleneck_width, width)
        self.down.weight = create_uniform_parameter((bottleneck_width, width), 1 / math.sqrt(width), generator)
        for weight in (self.down.bias, self.up.weight, self.up.bias):
            nn.init.zeros_(weight)
        self.dropout = nn.Dropout(DROPOUT)

    def forward(self, tokens: Tensor) -> Tensor:
        """Return the term to add to the block's output.

        Args:
            tokens: The tokens after the block's attention.
        """
        return SCALE * self.up(self.dropout(self.down(tokens).relu()))


def create_adapters(transformer: Transformer, bottleneck_width: int, generator: torch.Generator) -> nn.ModuleList:
    """Create one adapter for each block.

    Args:
        transformer: The ViT to adapt.
        bottleneck_width: The width of each adapter's hidden layer.
        generator: The source of the weights.
    """
    return nn.ModuleList(Adapter(transformer.token_width, bottleneck_width, generator) for _ in transformer.blocks)


def compute_first_block_outputs(transformer: Transformer, pixel_values: Tensor) -> list[Tensor]:
    """Return the tokens after the first block's attention and after its MLP, which no adapter affects.

    Args:
        transformer: The frozen ViT.
        pixel_values: A batch of shape (batch, 3, size, size).
    """
    return list(transformer.forward_block(0, transformer.embed(pixel_values), transformer.layout.read_rows))


def compute_adapted_features(
    transformer: Transformer, first_block_outputs: list[Tensor], adapters: nn.ModuleList | None
) -> Tensor:
    """Return the features under one set of adapters.

    Args:
        transformer: The frozen ViT.
        first_block_outputs: The result of `compute_first_block_outputs`.
        adapters: One adapter for each block, or None for the unmodified ViT.
    """
    attended, tokens = first_block_outputs
    if adapters is None:
        return transformer.compute_features(tokens, first_index=1)
    return transformer.compute_features(tokens + adapters[0](attended), list(adapters), first_index=1)
