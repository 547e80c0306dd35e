"""Features from inside a backbone: the pooled inputs of its last attention projections or convolutions.

The last layers of a pretrained network specialize in its pretraining task. Earlier ones retain more information about
fine-grained classes.
"""

from contextlib import ExitStack
from threading import get_ident

import torch
from torch import Tensor, nn
from torch.nn.functional import normalize

from hf_cflat.errors import InputError
from hf_cflat.models.backbone import Backbone

_ATTENTION_PROJECTION_SUFFIXES = (".o_proj", "attn.out_proj", "attn.proj", "attention.output.dense")
_CLS_TOKEN_SUFFIXES = (".embeddings.cls_token", ".embeddings.class_embedding", ".timm_model.cls_token")


def find_inner_layers(backbone: Backbone) -> list[nn.Module]:
    """Return the attention output projections or, without any, the convolutions with `kernel_size > stride`.

    Args:
        backbone: The network.

    Raises:
        InputError: If it has neither, apart from a convolution of the image itself.
    """
    modules = dict(backbone.named_modules())
    layers = [module for name, module in modules.items() if name.endswith(_ATTENTION_PROJECTION_SUFFIXES)] or [
        module
        for module in modules.values()
        if isinstance(module, nn.Conv2d) and module.kernel_size > module.stride and module.in_channels > 3
    ]
    if not layers:
        raise InputError(
            f"{backbone.network.name_or_path or 'This model'} has no attention layer or convolution that "
            "multilayer_lda can read. Change the model or the method."
        )
    return layers


class MultilayerEncoder:
    """A view of a backbone. It owns no weights.

    Args:
        backbone: The network.
        layer_count: How many of the last layers from `find_inner_layers` to read, at most.
    """

    def __init__(self, backbone: Backbone, layer_count: int) -> None:
        self._backbone = backbone
        self._layers = find_inner_layers(backbone)[-layer_count:]
        self._has_cls_token = any(name.endswith(_CLS_TOKEN_SUFFIXES) for name, _ in backbone.named_parameters())

    def compute_features(self, pixel_values: Tensor) -> Tensor:
        """Return the backbone's features and then each layer's pooled input, in fp32 and each with an RMS of 1.

        Args:
            pixel_values: A batch of shape (batch, 3, size, size).
        """
        pooled_inputs: list[Tensor] = []
        thread_id = get_ident()

        def record_input(layer: nn.Module, inputs: tuple[Tensor, ...]) -> None:
            if get_ident() == thread_id:  # A server's threads share the model, and so run each other's hooks.
                pooled_inputs.append(self._pool_input(layer, inputs[0], pixel_values.shape[0]))

        with ExitStack() as stack:
            for layer in self._layers:
                stack.enter_context(layer.register_forward_pre_hook(record_input))
            features = self._backbone(pixel_values)
        return torch.cat([normalize(part.float()) * part.shape[1] ** 0.5 for part in (features, *pooled_inputs)], 1)

    def _pool_input(self, layer: nn.Module, activations: Tensor, image_count: int) -> Tensor:
        """Return the CLS token or the mean over the spatial positions."""
        if any(isinstance(module, nn.Conv2d) for module in layer.modules()):
            activations = activations.movedim(1, -1)
        elif self._has_cls_token:
            return activations[:, 0]
        # Windowed attention has each image's windows in the batch dimension.
        return activations.reshape(image_count, -1, activations.shape[-1]).mean(1)
