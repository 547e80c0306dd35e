"""The structure of the ViT families, and faster forms of their forward that are equal up to rounding."""

from hf_cflat.vit.attention import ALL_ROWS, get_eager_attention_patches
from hf_cflat.vit.embeddings import get_embedding_patches
from hf_cflat.vit.fast_path import ViTFastPath, is_close
from hf_cflat.vit.layouts import LAYOUTS, Layout
from hf_cflat.vit.linear import use_fast_linears

__all__ = [
    "ALL_ROWS",
    "LAYOUTS",
    "Layout",
    "ViTFastPath",
    "get_eager_attention_patches",
    "get_embedding_patches",
    "is_close",
    "use_fast_linears",
]
