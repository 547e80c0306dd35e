"""Running a ViT's own modules block by block, so that adapters, prompts and branches can be inserted."""

from collections.abc import Callable, Sequence
from typing import cast

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from hf_cflat.vit import ALL_ROWS, Layout


class Transformer:
    """A view of a backbone's network. It owns no weights.

    Args:
        network: A ViT or DINOv2 classifier of transformers.
        layout: The layout of its family.

    Attributes:
        recompute: Whether to discard activations and recompute them in backward.
        compiled_forward_block: A compiled `layout.forward_block`, which all blocks without a prefix share in training.
    """

    def __init__(self, network: nn.Module, layout: Layout) -> None:
        self.network = network
        self.layout = layout
        self.blocks = cast(nn.ModuleList, network.get_submodule(layout.blocks))
        self.final_norm = network.get_submodule(layout.final_norm)
        self.token_width = cast(nn.LayerNorm, self.blocks[0].get_submodule(layout.attention_norm)).normalized_shape[0]
        self.recompute = False
        self.compiled_forward_block: Callable[..., tuple[Tensor, Tensor]] | None = None

    def embed(self, pixel_values: Tensor) -> Tensor:
        """Return the first block's input tokens.

        Args:
            pixel_values: A batch of shape (batch, 3, size, size).
        """
        return self.layout.embed(self.network, pixel_values)

    def run_blocks(
        self,
        tokens: Tensor,
        rows: slice,
        adapters: Sequence[nn.Module] | None = None,
        first_index: int = 0,
        prefixes: Sequence[Tensor] = (),
    ) -> Tensor:
        """Return the last block's output tokens.

        Args:
            tokens: The input of block `first_index`.
            rows: The tokens that the last block computes.
            adapters: One module for each block. Its output is added to the block's.
            first_index: The index of the first block to run.
            prefixes: The `prefix` of `forward_block` for each of the ViT's first blocks.
        """
        for index in range(first_index, len(self.blocks)):
            prefix = prefixes[index] if index < len(prefixes) else None
            if self.recompute and torch.is_grad_enabled():
                attended, tokens = checkpoint(self.forward_block, index, tokens, rows, prefix, use_reentrant=False)
            else:
                attended, tokens = self.forward_block(index, tokens, rows, prefix)
            if adapters is not None:
                tokens = tokens + adapters[index](attended)
        return tokens

    def forward_block(
        self, index: int, tokens: Tensor, rows: slice, prefix: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """Return the tokens after one block's attention, and after its MLP.

        Args:
            index: The block's index.
            tokens: The block's input.
            rows: The tokens to compute, if the block is the last.
            prefix: More keys and values for a frozen block's attention, of shape (batch or 1, 2, length, width).
        """
        rows = rows if index == len(self.blocks) - 1 else ALL_ROWS
        if prefix is not None:
            return self.layout.forward_prefixed_block(self.blocks[index], tokens, rows, prefix)
        if self.compiled_forward_block and rows == ALL_ROWS and torch.is_grad_enabled():
            torch._dynamo.maybe_mark_dynamic(tokens, 0)  # Otherwise each task's last batch would recompile.
            return self.compiled_forward_block(self.blocks[index], tokens)
        return self.layout.forward_block(self.blocks[index], tokens, rows)

    def compute_features(
        self,
        tokens: Tensor,
        adapters: Sequence[nn.Module] | None = None,
        first_index: int = 0,
        prefixes: Sequence[Tensor] = (),
    ) -> Tensor:
        """Return the pooled fp32 features.

        Args:
            tokens: The input of block `first_index`.
            adapters: One module for each block. Its output is added to the block's.
            first_index: The index of the first block to run.
            prefixes: The `prefix` of `forward_block` for each of the ViT's first blocks.
        """
        return self.layout.pool(
            self.final_norm(self.run_blocks(tokens, self.layout.read_rows, adapters, first_index, prefixes))
        ).float()
