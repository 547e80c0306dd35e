"""MEMO: memory-efficient expandable model."""

import torch
from torch import Tensor, nn

from hf_cflat.methods.base import register_method
from hf_cflat.methods.der import DER, ExpandingClassifier, ExpansionOptions
from hf_cflat.models import Backbone, Output, Preprocessing
from hf_cflat.models.branches import cut_last_stage


class BranchingClassifier(ExpandingClassifier):
    """A shared trunk with one branch per task. A ViT's trunk trains in the first task only.

    Args:
        backbone: A ViT or a ResNet, whose last stage becomes the branch.
        preprocessing: The backbone's image preprocessing.
        options: The method's options.
    """

    def __init__(self, backbone: Backbone, preprocessing: Preprocessing, options: ExpansionOptions) -> None:
        super().__init__(backbone, preprocessing, options)
        self._run_trunk, self.branch = cut_last_stage(self.backbone)
        # A ResNet's trunk trains in every task, so none of its features can be cached.
        self.reads_pixels = self.backbone.transformer is None

    def get_trainable_encoder(self) -> nn.Module:
        return self.branch

    def forward_trunk(self, pixel_values: Tensor) -> Tensor:
        return self._run_trunk(self.backbone, pixel_values)

    def is_trunk_trainable(self) -> bool:
        """Return whether the trunk trains in the current task."""
        return self.reads_pixels or len(self.task_sizes) == 1

    def expand_for_task(self, generator: torch.Generator, head_generator: torch.Generator | None) -> None:
        super().expand_for_task(generator, head_generator)
        if self.reads_pixels:
            self.num_frozen_encoders = 0
        elif len(self.task_sizes) == 2:
            self.freeze(self.backbone)

    def compute_frozen_features(self, pixel_values: Tensor, first: int) -> list[Tensor]:
        return super().compute_frozen_features(pixel_values, first) if self.num_frozen_encoders else []

    def classify(self, frozen_features: list[Tensor], pixel_values: Tensor) -> Output:
        return super().classify(frozen_features or super().compute_frozen_features(pixel_values, 0), pixel_values)

    def precompute_batch_features(self, pixel_values: Tensor) -> list[Tensor]:
        return [] if self.is_trunk_trainable() else super().precompute_batch_features(pixel_values)

    def compute_training_output(self, pixel_values: Tensor, shared: list[Tensor]) -> Output:
        # While the trunk trains, gradients reach it through the frozen branches too.
        return super().compute_training_output(pixel_values, shared or super().precompute_batch_features(pixel_values))


@register_method("memo")
class MEMO(DER):
    """DER with a shared trunk, so that each task adds only a last stage (Zhou et al., ICLR 2023)."""

    model_class = BranchingClassifier
    takes_lora = False
