"""fp32 matrix products on AMD CPUs with AVX-512, where oneDNN is twice as fast as the MKL that PyTorch calls."""

import torch
from torch import Tensor, nn
from torch.nn.functional import linear

from hf_cflat.compat import get_cpu_capabilities

MIN_MATRIX_DIMENSION = 128
"""Below this size, oneDNN takes longer to reorder the weights than it saves."""


def find_slow_linears(network: nn.Module) -> list[nn.Linear]:
    """Return the layers that `FastLinear` speeds up on this CPU.

    Args:
        network: The module to search.
    """
    is_amd = "AMD" in get_cpu_capabilities().get("cpu_name", "")
    # With AVX2 only, oneDNN equals MKL in forward and is half as fast in backward.
    if not (is_amd and torch.backends.cpu.get_cpu_capability() == "AVX512" and torch.backends.mkldnn.is_available()):
        return []
    layers = [module for module in network.modules() if type(module) is nn.Linear]
    return [layer for layer in layers if min(layer.weight.shape) >= MIN_MATRIX_DIMENSION]


def use_fast_linears(network: nn.Module) -> None:
    """Change the class of the layers from `find_slow_linears` to `FastLinear`.

    Args:
        network: The module to modify.
    """
    for layer in find_slow_linears(network):
        layer.__class__ = FastLinear


class FastLinear(nn.Linear):
    """An `nn.Linear` that runs large fp32 products on the CPU through oneDNN."""

    def forward(self, inputs: Tensor) -> Tensor:
        """Apply the layer.

        Args:
            inputs: A tensor whose last dimension is `in_features`.
        """
        row_count = inputs.numel() // self.in_features
        is_fp32 = inputs.is_cpu and inputs.dtype == torch.float32 and not torch.is_autocast_enabled("cpu")
        if not is_fp32 or torch.compiler.is_compiling() or row_count < MIN_MATRIX_DIMENSION:
            return linear(inputs, self.weight, self.bias)
        # Only convolutions use oneDNN in both forward and backward. This 1×1 convolution has a pixel for each row.
        pixels = inputs.reshape(1, row_count, 1, -1).permute(0, 3, 1, 2)
        outputs = torch.mkldnn_convolution(pixels, self.weight[..., None, None], self.bias, (0, 0), (1, 1), (1, 1), 1)
        return outputs.permute(0, 2, 3, 1).reshape(*inputs.shape[:-1], -1)
