"""Self-attention for all of a block's rows, or only for the rows that are read afterwards."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import dropout, linear
from transformers import PreTrainedModel

from hf_cflat.compat import get_qkv_projections
from hf_cflat.patching import Patch
from hf_cflat.vit.linear import FastLinear

ALL_ROWS = slice(None)


def get_eager_attention_patches(network: PreTrainedModel) -> list[Patch]:
    """Return the patches that select eager attention. On a CPU it is faster than fused attention, above all in bf16.

    Args:
        network: A transformers model, or the wrapper of a timm model.
    """
    patches: list[Patch] = [
        (module, {"fused_attn": False}) for module in network.modules() if hasattr(module, "fused_attn")
    ]
    if network.config._attn_implementation == "sdpa":
        patches.append((network.config, {"_attn_implementation_internal": "eager"}))
    return patches


def compute_attention(attention: Any, tokens: Tensor, rows: slice) -> Tensor:
    """Return `attention(tokens)[:, rows]`, without computing the other rows where that is possible.

    Args:
        attention: A self-attention module from transformers or timm.
        tokens: Its input, of shape (batch, tokens, width).
        rows: The tokens whose output is needed.
    """
    is_fused = hasattr(attention, "qkv")
    projections = [attention.qkv] if is_fused else get_qkv_projections(attention)
    if rows == ALL_ROWS or projections is None or not is_standard_attention(attention, projections):
        output = attention(tokens)
        return (output[0] if isinstance(output, tuple) else output)[:, rows]
    chunk_count = 3 // len(projections)
    weights = [chunk for layer in projections for chunk in layer.weight.chunk(chunk_count)]
    biases = [chunk for layer in projections for chunk in _get_bias(layer).chunk(chunk_count)]
    dropout_rate = 0.0
    if attention.training:
        dropout_rate = attention.attn_drop.p if is_fused else attention.attention_dropout
    context = _compute_row_attention(tokens, rows, weights, biases, attention.head_dim, dropout_rate)
    return attention.proj_drop(attention.proj(context)) if is_fused else attention.o_proj(context)


def is_standard_attention(attention: nn.Module, projections: list[nn.Linear]) -> bool:
    """Return false for projections with LoRA, and for attention with normalization or gates of its own.

    Args:
        attention: A self-attention module from transformers or timm.
        projections: Its query, key and value layers, or its fused one.
    """
    other_modules = (module for name, module in attention.named_children() if not name.endswith(("qkv", "proj")))
    if any(type(module) not in (nn.Dropout, nn.Identity) for module in other_modules):
        return False
    return all(type(layer) in (nn.Linear, FastLinear) for layer in projections)


def _compute_row_attention(
    tokens: Tensor, rows: slice, weights: list[Tensor], biases: list[Tensor], head_width: int, dropout_rate: float
) -> Tensor:
    """Compute no key or value for any token, by q·(Kx) = (Kᵀq)·x and Σ a·Vx = V(Σ a·x).

    The subscripts are b: batch, r: row, h: head, d: a head's width, w: the tokens' width, n: token.
    """
    queries = linear(tokens[:, rows], weights[0], biases[0]).unflatten(2, (-1, head_width)) * head_width**-0.5
    key_weight, value_weight, key_bias, value_bias = (
        tensor.unflatten(0, (-1, head_width)) for tensor in (*weights[1:], *biases[1:])
    )
    scores = torch.einsum("brhw,bnw->brhn", torch.einsum("brhd,hdw->brhw", queries, key_weight), tokens)
    # The key bias cancels in the softmax, but DDP waits for its gradient.
    probabilities = dropout((scores + 0 * key_bias.sum()).softmax(3), dropout_rate)
    values = torch.einsum("brhw,hdw->brhd", torch.einsum("brhn,bnw->brhw", probabilities, tokens), value_weight)
    return (values + probabilities.sum(3, keepdim=True) * value_bias).flatten(2)


def _get_bias(layer: nn.Linear) -> Tensor:
    return layer.weight.new_zeros(layer.out_features) if layer.bias is None else layer.bias
