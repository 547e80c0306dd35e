"""Self-attention with additional keys and values, as in prefix tuning (Li and Liang, ACL 2021)."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from hf_cflat.compat import flatten_attention
from hf_cflat.vit.attention import is_standard_attention


def supports_prefix(attention: Any) -> bool:
    """Return whether `compute_prefix_attention` with an empty prefix equals the module in eval mode.

    Args:
        attention: A self-attention module from transformers or timm.
    """
    return not hasattr(attention, "qkv") or is_standard_attention(attention, [attention.qkv])


def compute_prefix_attention(attention: Any, tokens: Tensor, rows: slice, prefix: Tensor) -> Tensor:
    """Return the output of a frozen attention module whose queries also attend to a prefix. It applies no dropout.

    Args:
        attention: A self-attention module from transformers or timm.
        tokens: Its input, of shape (batch, tokens, width).
        rows: The tokens whose output is needed.
        prefix: Projected keys and values, of shape (batch or 1, 2, length, width).
    """
    if hasattr(attention, "qkv"):
        queries, keys, values = attention.qkv(tokens).chunk(3, 2)
        queries, output_projection = queries[:, rows], attention.proj
    else:
        attention = flatten_attention(attention)
        queries, keys, values = attention.q_proj(tokens[:, rows]), attention.k_proj(tokens), attention.v_proj(tokens)
        output_projection = attention.o_proj
    prefix_keys, prefix_values = prefix.to(keys.dtype).expand(len(tokens), -1, -1, -1).unbind(1)
    inputs = (queries, torch.cat([prefix_keys, keys], 1), torch.cat([prefix_values, values], 1))
    queries, keys, values = (tensor.unflatten(2, (-1, attention.head_dim)).transpose(1, 2) for tensor in inputs)
    return output_projection(scaled_dot_product_attention(queries, keys, values).transpose(1, 2).flatten(2))
