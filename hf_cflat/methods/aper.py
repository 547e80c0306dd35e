"""APER: adapt and merge, with adapters."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from hf_cflat.methods.adapted import AdaptedClassifier, FirstTaskAdapterMethod
from hf_cflat.methods.base import register_method
from hf_cflat.methods.simplecil import SimpleCIL
from hf_cflat.models import Output
from hf_cflat.validation import COUNT, check_ranges


@dataclass
class AperOptions:
    """The options of APER.

    Args:
        adapter_width: The bottleneck width of an adapter.
    """

    adapter_width: int = 64

    def __post_init__(self) -> None:
        check_ranges(self, adapter_width=COUNT)


class MergedClassifier(AdaptedClassifier):
    """A linear head on the concatenated features of the ViT without and with one adapter set."""

    def list_encoder_adapters(self) -> list[nn.ModuleList | None]:
        return [None, *self.adapter_sets]

    def expand_for_task(self, generator: torch.Generator, head_generator: torch.Generator | None) -> None:
        if len(self.task_sizes) == 1:
            self.add_adapters(generator)
        self.expand_solved_head(self.num_frozen_encoders * self.backbone.width)

    def classify(self, frozen_features: list[Tensor], pixel_values: Tensor) -> Output:
        features = torch.cat(frozen_features, 1)
        return Output(features, self.head(features))


@register_method("aper")
class APER(FirstTaskAdapterMethod, SimpleCIL):
    """Adapters trained on the first task, then SimpleCIL on the plain and the adapted features (Zhou et al., 2024)."""

    model_class = MergedClassifier
    options_class = AperOptions
    encoder_count = 2
