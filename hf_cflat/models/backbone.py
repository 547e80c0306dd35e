"""A Hugging Face image classifier without its head."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from copy import deepcopy
from typing import Any, cast

import torch
from timm.layers import resample_abs_pos_embed
from timm.models import VisionTransformer
from torch import Tensor, nn
from transformers import PreTrainedConfig, PreTrainedModel

from hf_cflat.errors import InputError
from hf_cflat.models.networks import correct_tensorflow_rates, find_head_names, is_timm
from hf_cflat.models.transformer import Transformer
from hf_cflat.vit import LAYOUTS, get_eager_attention_patches, is_close, use_fast_linears

_PREFIX_TOKEN_COUNTS = {"vit": 1, "deit": 2}
"""The model types whose position embeddings `set_image_size` resamples, with their tokens before the patches."""


def to_channels_last(pixel_values: Tensor) -> Tensor:
    """Return the batch in the memory format in which convolutions are fastest. They keep their input's format.

    Args:
        pixel_values: A batch of shape (batch, 3, height, width).
    """
    return pixel_values.contiguous(memory_format=torch.channels_last)


class Backbone(nn.Module):
    """Computes the features that the checkpoint's own head would read.

    Args:
        network: An image classifier of transformers. Its head is replaced by the identity, in place.

    Attributes:
        width: The number of features.
        head_names: The names of the removed head layers in `network`.
        transformer: A block-by-block view of `network`, if `probe` found it to be a plain ViT.
    """

    def __init__(self, network: PreTrainedModel) -> None:
        super().__init__()
        self.network: Any = network
        self.head_names = find_head_names(network)
        self.width = cast(nn.Linear, network.get_submodule(self.head_names[0])).in_features
        self._remove_heads()
        correct_tensorflow_rates(network)
        self.transformer: Transformer | None = None
        for name, weight in network.named_parameters():
            # Only masked pre-training uses it, and DDP waits for a gradient of every trainable weight.
            if name.endswith("mask_token"):
                weight.requires_grad_(False)

    def forward(self, pixel_values: Tensor) -> Tensor:
        """Return fp32 features of shape (batch, width).

        Args:
            pixel_values: A batch of shape (batch, 3, size, size).
        """
        if self.transformer:
            return self.transformer.compute_features(self.transformer.embed(pixel_values))
        return self.network(to_channels_last(pixel_values)).logits.float()

    @torch.no_grad()
    @torch.autocast("cpu", enabled=False)  # The comparison needs fp32, also if the caller loads under autocast.
    def probe(self, image_size: int) -> None:
        """Run one image, and set `transformer` if running block by block reproduces the network's features.

        Args:
            image_size: The side of the model's input in pixels.
        """
        pixel_values = torch.randn(1, 3, image_size, image_size, generator=torch.Generator().manual_seed(0))
        expected = self(pixel_values)
        # timm has many ViTs with other submodules. They run through their own forward.
        with suppress(KeyError, AttributeError, TypeError, RuntimeError):
            transformer = Transformer(self.network, LAYOUTS[self.network.config.model_type])
            is_covered = all(map(transformer.layout.covers, transformer.blocks))
            if is_covered and is_close(transformer.compute_features(transformer.embed(pixel_values)), expected):
                self.transformer = transformer

    def require_transformer(self, method_name: str) -> Transformer:
        """Return `transformer`.

        Args:
            method_name: The method that needs it, for the error message.

        Raises:
            InputError: If the network is not a plain ViT or a DINOv2.
        """
        if self.transformer is None:
            name = self.network.name_or_path or "this model"
            raise InputError(
                f"{method_name} needs a plain ViT or a DINOv2, and {name} is neither. Change the model or the method."
            )
        return self.transformer

    def export_config(self) -> dict[str, Any]:
        """Return the network's config as JSON values, without the checkpoint's classes and path."""
        config = deepcopy(self.network.config)
        _set_class_names(config, ["unused", "unused too"])
        return {name: value for name, value in config.to_dict().items() if name != "_name_or_path"}

    def tune_for_cpu(self) -> None:
        """Switch to the attention and linear kernels that are fastest on a CPU."""
        for owner, attributes in get_eager_attention_patches(self.network):
            owner.__dict__.update(attributes)
        use_fast_linears(self.network)

    @contextmanager
    def attach_head(self, head: nn.Linear, class_names: list[str]) -> Iterator[PreTrainedModel]:
        """Yield the network as a complete transformers classifier, for saving.

        Args:
            head: The layer that maps features to logits. A network that averages two heads gets it twice.
            class_names: One name for each logit. They stay in the network's config.
        """
        _set_class_names(self.network.config, class_names)
        for index, name in enumerate(self.head_names):
            self.network.set_submodule(name, deepcopy(head) if index else head)
        try:
            yield self.network
        finally:
            self._remove_heads()

    def set_image_size(self, size: int) -> None:
        """Resample a ViT's position embeddings. DINOv2 does so in every forward pass, and a ResNet has none.

        Args:
            size: The side of the model's input in pixels.

        Raises:
            InputError: If `size` is not a multiple of a ViT's patch size.
        """
        config = self.network.config
        if is_timm(config) and isinstance(self.network.timm_model, VisionTransformer):
            vit = self.network.timm_model
            count_patches_per_side(size, vit.patch_embed.patch_size[0])
            vit.set_input_size((size, size))
            config.model_args = {**(config.model_args or {}), "img_size": size}
        elif config.model_type in _PREFIX_TOKEN_COUNTS:
            side = count_patches_per_side(size, config.patch_size)
            embeddings = self.network.base_model.embeddings
            positions = resample_abs_pos_embed(
                embeddings.position_embeddings.detach(),
                [side, side],
                num_prefix_tokens=_PREFIX_TOKEN_COUNTS[config.model_type],
            )
            embeddings.position_embeddings = nn.Parameter(positions)
            embeddings.image_size = embeddings.patch_embeddings.image_size = (size, size)
            config.image_size = size
        elif config.model_type in ("dinov2", "dinov2_with_registers"):
            count_patches_per_side(size, config.patch_size)

    def _remove_heads(self) -> None:
        for name in self.head_names:
            self.network.set_submodule(name, nn.Identity())


def count_patches_per_side(image_size: int, patch_size: int) -> int:
    """Return `image_size // patch_size`.

    Args:
        image_size: The side of the model's input in pixels.
        patch_size: The side of a patch in pixels.

    Raises:
        InputError: If the division has a remainder.
    """
    if image_size % patch_size:
        nearest = max(round(image_size / patch_size), 1) * patch_size
        raise InputError(
            f"image_size={image_size} is not a multiple of the model's patch size, {patch_size}. Use {nearest}."
        )
    return image_size // patch_size


def _set_class_names(config: PreTrainedConfig, class_names: list[str]) -> None:
    config.num_labels = len(class_names)  # PVT's config does not derive it from id2label.
    config.id2label = dict(enumerate(class_names))
    config.label2id = {name: label for label, name in enumerate(class_names)}
    # transformers treats a single class as a regression, and rejects any other problem_type for it.
    config.problem_type = "single_label_classification" if len(class_names) > 1 else None
    for stale_name in ("label_names", "label_descriptions", "num_classes"):
        vars(config).pop(stale_name, None)
