"""The default method with a head that also reads the backbone's last inner layers."""

from dataclasses import dataclass

import torch
from torch import Tensor

from hf_cflat.errors import InputError
from hf_cflat.methods.base import register_method
from hf_cflat.methods.damped_lda import DampedLDA, DampedLDAOptions
from hf_cflat.methods.damped_lda_model import DampedLDAClassifier
from hf_cflat.models import Backbone, Output, Preprocessing
from hf_cflat.models.inner_features import MultilayerEncoder
from hf_cflat.validation import COUNT, check_ranges

MAX_FEATURE_WIDTH = 16_384
"""The scatter matrix is then 1 GiB, and the time to solve for the head is cubic in the width."""


@dataclass
class MultilayerLDAOptions(DampedLDAOptions):
    """The options of `damped_lda`, and `inner_layers`.

    Args:
        inner_layers: How many of the last attention layers or convolutions the head reads, at most.
    """

    inner_layers: int = 4

    def __post_init__(self) -> None:
        super().__post_init__()
        check_ranges(self, inner_layers=COUNT)


class MultilayerClassifier(DampedLDAClassifier):
    """A linear head on the features of a `MultilayerEncoder`. Training reads only the backbone's own features.

    Args:
        backbone: The feature extractor, in evaluation mode.
        preprocessing: The backbone's image preprocessing.
        options: A `MultilayerLDAOptions`.
    """

    is_transformers_native = False

    def __init__(self, backbone: Backbone, preprocessing: Preprocessing, options: MultilayerLDAOptions) -> None:
        super().__init__(backbone, preprocessing, options)
        self._encoder = MultilayerEncoder(backbone, options.inner_layers)
        with torch.no_grad():
            image = torch.zeros(1, 3, preprocessing.size, preprocessing.size)
            self.feature_width = self._encoder.compute_features(image).shape[1]
        if self.feature_width > MAX_FEATURE_WIDTH:
            raise InputError(
                f"inner_layers={options.inner_layers} gives {self.feature_width} features, and the limit is "
                f"{MAX_FEATURE_WIDTH}. Lower inner_layers in method_options."
            )

    def classify(self, frozen_features: list[Tensor], pixel_values: Tensor) -> Output:
        features = self._encoder.compute_features(pixel_values)
        return Output(features, self.head(features))


@register_method("multilayer_lda")
class MultilayerLDA(DampedLDA):
    """`damped_lda` on the features of several layers, an idea from LayUP (Ahrens et al., 2024)."""

    model_class = MultilayerClassifier
    options_class = MultilayerLDAOptions
