"""DER: dynamically expandable representation."""

from copy import deepcopy
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor, nn

from hf_cflat.data import Task
from hf_cflat.methods.base import Batch, Encode, register_method
from hf_cflat.methods.replay import Replay
from hf_cflat.models import Backbone, Classifier, Output, Preprocessing
from hf_cflat.models.heads import LinearHead
from hf_cflat.validation import NON_NEGATIVE, check_ranges


@dataclass
class ExpansionOptions:
    """The options of DER and MEMO.

    Args:
        auxiliary_weight: The weight of the auxiliary head's loss.
        align_weights: Whether to apply weight alignment to the head after each task.
    """

    auxiliary_weight: float = 1.0
    align_weights: bool = False

    def __post_init__(self) -> None:
        check_ranges(self, auxiliary_weight=NON_NEGATIVE)


class ExpandingClassifier(Classifier):
    """Concatenates the features of one encoder per task. Only the latest encoder trains.

    Args:
        backbone: The first encoder.
        preprocessing: The backbone's image preprocessing.
        options: The method's options.
    """

    is_transformers_native = False
    reads_pixels = False
    auxiliary_head: LinearHead | None

    def __init__(self, backbone: Backbone, preprocessing: Preprocessing, options: ExpansionOptions) -> None:
        super().__init__(backbone, preprocessing, options)
        self.finished = nn.ModuleList()
        self.auxiliary_head = None

    def get_trainable_encoder(self) -> nn.Module:
        """Return the encoder of the current task. `finished` contains those of the earlier tasks."""
        return self.backbone

    def forward_trunk(self, pixel_values: Tensor) -> Tensor:
        """Return the common input of all encoders.

        Args:
            pixel_values: A batch of preprocessed images.
        """
        return pixel_values

    def expand_for_task(self, generator: torch.Generator, head_generator: torch.Generator | None) -> None:
        self.num_frozen_encoders = len(self.task_sizes)
        if self.num_frozen_encoders > 1:
            self.finished.append(self.freeze(deepcopy(self.get_trainable_encoder())))
        self.expand_head(self.num_frozen_encoders * self.backbone.width, head_generator)

    def compute_frozen_features(self, pixel_values: Tensor, first: int) -> list[Tensor]:
        hidden = self.forward_trunk(pixel_values)
        return [encoder(hidden).float() for encoder in [*self.finished, self.get_trainable_encoder()][first:]]

    def classify(self, frozen_features: list[Tensor], pixel_values: Tensor) -> Output:
        features = torch.cat(frozen_features, 1)
        auxiliary = None if self.auxiliary_head is None else self.auxiliary_head(frozen_features[-1])
        return Output(features, self.head(features), auxiliary)

    def precompute_batch_features(self, pixel_values: Tensor) -> list[Tensor]:
        hidden = self.forward_trunk(pixel_values)
        return [hidden, *(encoder(hidden).float() for encoder in self.finished)]

    def compute_training_output(self, pixel_values: Tensor, shared: list[Tensor]) -> Output:
        hidden, *old_features = shared
        new_features = self.get_trainable_encoder()(hidden).float()
        return ExpandingClassifier.classify(self, [*old_features, new_features], pixel_values)


@register_method("der")
class DER(Replay):
    """Adds a copy of the backbone for each task (Yan et al., CVPR 2021), without that paper's masks and pruning."""

    model_class: ClassVar[type[Classifier]] = ExpandingClassifier
    options_class = ExpansionOptions

    def begin_task(self, task: Task, generator: torch.Generator) -> None:
        super().begin_task(task, generator)
        if task.first_label:
            # It reads only the new features, and has one output for each new class and one for all old classes.
            head_generator = generator if self.config.head_init == "uniform" else None
            self.model.auxiliary_head = LinearHead(self.model.backbone.width, len(task.labels) + 1, head_generator)

    def loss(self, output: Output, batch: Batch) -> Tensor:
        classification_loss = super().loss(output, batch)
        if output.auxiliary is None:
            return classification_loss
        auxiliary_labels = (batch["labels"] - self.task.first_label + 1).clamp(min=0)
        auxiliary_loss = self.cross_entropy(output.auxiliary, auxiliary_labels)
        return classification_loss + self.options.auxiliary_weight * auxiliary_loss

    def end_task(self, encode: Encode) -> None:
        self.model.auxiliary_head = None
        if self.options.align_weights:
            self.align_head()
        super().end_task(encode)
