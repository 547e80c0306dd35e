"""The submodules of each ViT family, so that a block can run sublayer by sublayer, and for some of its rows only."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from hf_cflat.vit.attention import ALL_ROWS, compute_attention
from hf_cflat.vit.prefix_attention import compute_prefix_attention, supports_prefix

CLS_ROW = slice(0, 1)


@dataclass(frozen=True)
class Layout:
    """The names of a family's submodules, and the functions that run them.

    Args:
        blocks: The path of the list of blocks in the network.
        final_norm: The path of the normalization after the last block.
        attention_norm: The name of a block's normalization before its attention.
        attention: The name of a block's attention.
        after_attention: The names of the modules between the attention and its residual connection.
        feed_forward: The names of the modules of the second residual branch, in order.
        read_rows: The tokens that the head reads.
    """

    blocks: str
    final_norm: str
    attention_norm: str
    attention: str
    after_attention: tuple[str, ...]
    feed_forward: tuple[str, ...]
    read_rows: slice

    def embed(self, network: Any, pixel_values: Tensor) -> Tensor:
        """Return the input tokens of the first block.

        Args:
            network: A classifier of this family.
            pixel_values: A batch of normalized images.
        """
        vit = getattr(network, "timm_model", None)
        if vit is None:
            return network.base_model.embeddings(pixel_values)
        return vit.norm_pre(vit.patch_drop(vit._pos_embed(vit.patch_embed(pixel_values))))

    def get_cls_position_embedding(self, network: Any) -> Tensor | float:
        """Return the position embedding of the CLS token, or 0 if it has none.

        Args:
            network: A classifier of this family.
        """
        vit = getattr(network, "timm_model", None)
        if vit is None:
            return network.base_model.embeddings.position_embeddings[:, :1]
        return 0.0 if vit.no_embed_class or vit.pos_embed is None else vit.pos_embed[:, :1]

    def covers(self, block: nn.Module) -> bool:
        """Return whether `forward_block` uses all weights. Comparing outputs misses a module initialized to zero.

        Args:
            block: One block of the network.
        """
        module_names = {self.attention_norm, self.attention, *self.after_attention, *self.feed_forward}
        return all(name.partition(".")[0] in module_names for name, _ in block.named_parameters())

    def forward_block(self, block: nn.Module, tokens: Tensor, rows: slice = ALL_ROWS) -> tuple[Tensor, Tensor]:
        """Run one block.

        Args:
            block: The block.
            tokens: Its input, of shape (batch, tokens, width).
            rows: The tokens whose output is needed.

        Returns:
            Those rows after the attention sublayer, and after the complete block.
        """
        normalized = block.get_submodule(self.attention_norm)(tokens)
        attention_output = compute_attention(block.get_submodule(self.attention), normalized, rows)
        return self._finish_block(block, tokens[:, rows], attention_output)

    def supports_prefix(self, block: nn.Module) -> bool:
        """Return whether `forward_prefixed_block` can run a block.

        Args:
            block: One block of the network.
        """
        return supports_prefix(block.get_submodule(self.attention))

    def forward_prefixed_block(
        self, block: nn.Module, tokens: Tensor, rows: slice, prefix: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Run one frozen block as `forward_block` does, with a prefix for its attention.

        Args:
            block: The block.
            tokens: Its input, of shape (batch, tokens, width).
            rows: The tokens whose output is needed.
            prefix: Projected keys and values, of shape (batch or 1, 2, length, width).
        """
        normalized = block.get_submodule(self.attention_norm)(tokens)
        attention_output = compute_prefix_attention(block.get_submodule(self.attention), normalized, rows, prefix)
        return self._finish_block(block, tokens[:, rows], attention_output)

    def _finish_block(self, block: nn.Module, tokens: Tensor, attention_output: Tensor) -> tuple[Tensor, Tensor]:
        hidden = tokens + _run_modules(block, self.after_attention, attention_output)
        return hidden, hidden + _run_modules(block, self.feed_forward, hidden)

    def pool(self, tokens: Tensor) -> Tensor:
        """Return the head's input.

        Args:
            tokens: The `read_rows` after the final normalization.
        """
        return tokens[:, 0] if self.read_rows == CLS_ROW else torch.cat([tokens[:, 0], tokens[:, 1:].mean(1)], 1)


LAYOUTS = {
    "vit": Layout(
        "vit.layers",
        "vit.layernorm",
        "layernorm_before",
        "attention",
        ("dropout",),
        ("layernorm_after", "mlp", "dropout"),
        read_rows=CLS_ROW,
    ),
    "dinov2": Layout(
        "dinov2.encoder.layer",
        "dinov2.layernorm",
        "norm1",
        "attention",
        ("layer_scale1", "drop_path"),
        ("norm2", "mlp", "layer_scale2", "drop_path"),
        read_rows=ALL_ROWS,
    ),
    "timm_wrapper": Layout(
        "timm_model.blocks",
        "timm_model.norm",
        "norm1",
        "attn",
        ("ls1", "drop_path1"),
        ("norm2", "mlp", "ls2", "drop_path2"),
        read_rows=CLS_ROW,
    ),
}


def _run_modules(block: nn.Module, names: tuple[str, ...], tokens: Tensor) -> Tensor:
    for name in names:
        tokens = block.get_submodule(name)(tokens)
    return tokens
