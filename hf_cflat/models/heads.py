"""Classifier heads. They run in fp32, at negligible cost, because close logits would tie in bf16."""

import math
from collections.abc import Callable
from functools import wraps
from typing import ParamSpec, TypeVar, cast

import torch
from torch import Tensor, nn
from torch.nn.functional import normalize

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


def disable_autocast(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Decorate a function so that it runs with autocast disabled.

    Args:
        function: A function whose last positional argument is an fp32 tensor, which selects the device type.
    """

    @wraps(function)
    def wrapper(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        with torch.autocast(cast(Tensor, args[-1]).device.type, enabled=False):
            return function(*args, **kwargs)

    return wrapper


def create_uniform_parameter(shape: tuple[int, ...], bound: float, generator: torch.Generator | None) -> nn.Parameter:
    """Create a parameter that is uniform in [-bound, bound].

    Args:
        shape: The parameter's shape.
        bound: The largest absolute value.
        generator: The source of the values, or None for zeros.
    """
    weights = torch.zeros(shape)
    return nn.Parameter(weights.uniform_(-bound, bound, generator=generator) if generator else weights)


class LinearHead(nn.Linear):
    """A linear layer in fp32 whose bias is initially zero.

    Args:
        width: The number of input features.
        num_classes: The number of logits.
        generator: The source of the weights, or None for zeros.
    """

    def __init__(self, width: int, num_classes: int, generator: torch.Generator | None) -> None:
        # An edit can leave the first task without classes, and torch warns when it initializes an empty layer.
        super().__init__(width, num_classes or 1, device="meta")
        self.out_features = num_classes
        self.weight = create_uniform_parameter((num_classes, width), math.sqrt(3 / width), generator)
        self.bias = nn.Parameter(torch.zeros(num_classes))

    @disable_autocast
    def forward(self, features: Tensor) -> Tensor:
        """Return the logits.

        Args:
            features: An fp32 tensor of shape (batch, width).
        """
        return super().forward(features)

    @torch.no_grad()
    def copy_weights_from(self, previous_head: nn.Linear) -> None:
        """Overwrite the first rows and columns.

        Args:
            previous_head: A layer with at most as many inputs and outputs.
        """
        self.weight[: previous_head.out_features, : previous_head.in_features] = previous_head.weight
        self.bias[: previous_head.out_features] = previous_head.bias


class CosineHead(nn.Module):
    """Scores by cosine similarity with a learned scale, in fp32.

    Args:
        width: The number of input features.
        num_classes: The number of logits.
        generator: The source of the weights.
    """

    def __init__(self, width: int, num_classes: int, generator: torch.Generator) -> None:
        super().__init__()
        self.weight = create_uniform_parameter((num_classes, width), 1 / math.sqrt(width), generator)
        self.scale = nn.Parameter(torch.ones(()))

    @disable_autocast
    def forward(self, features: Tensor) -> Tensor:
        """Return the logits.

        Args:
            features: An fp32 tensor of shape (batch, width).
        """
        return self.scale * normalize(features) @ normalize(self.weight).T
