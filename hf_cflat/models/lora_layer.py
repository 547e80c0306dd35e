"""A LoRA layer that also adapts callers that bypass its forward."""

from typing import Any, cast

import torch
from peft.tuners.lora import Linear
from torch import Tensor
from torch.nn.functional import linear


class LoraLinear(Linear):
    """PEFT's linear layer, with a `weight` that includes the update.

    timm's BEiT, EVA-02, SwinV2 and DINOv3, and `nn.MultiheadAttention`, pass a layer's `weight` to `F.linear`. PEFT
    returns the frozen weight there, so the update would get no gradient.
    """

    @property
    def weight(self) -> Tensor:
        """The base weight plus the differentiable low-rank update."""
        base_weight = cast(Tensor, self.get_base_layer().weight)
        return base_weight if self.merged else base_weight + self.get_delta_weight(self.active_adapters[0])

    def forward(self, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        """Apply the layer. Under CUDA autocast, the update is added to the weight, since that is faster."""
        if torch.is_autocast_enabled("cuda"):
            return linear(x, self.weight, self.bias)
        return super().forward(x, *args, **kwargs)
