"""The base of the methods with adapters: a frozen ViT, and adapter sets that each train once under a temporary head."""

from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from hf_cflat.data import LabeledImages, Task
from hf_cflat.methods.base import Encode, Method
from hf_cflat.models import Backbone, Classifier, Output, Preprocessing
from hf_cflat.models.adapters import compute_adapted_features, compute_first_block_outputs, create_adapters
from hf_cflat.models.heads import CosineHead


class AdaptedClassifier(Classifier):
    """A frozen ViT with sets of adapters. Only the latest set trains.

    Args:
        backbone: A ViT.
        preprocessing: The backbone's image preprocessing.
        options: The method's options, with the field `adapter_width`.
    """

    is_transformers_native = False
    reads_pixels = False
    temporary_head: CosineHead | None

    def __init__(self, backbone: Backbone, preprocessing: Preprocessing, options: object) -> None:
        super().__init__(backbone, preprocessing, options)
        self.transformer = self.freeze(self.backbone).require_transformer("A method with adapters")
        self.adapter_sets: Any = nn.ModuleList()
        self.temporary_head = None

    def add_adapters(self, generator: torch.Generator) -> None:
        """Freeze the latest adapter set, and append a trainable one.

        Args:
            generator: Initializes the new adapters.
        """
        if self.adapter_sets:
            self.freeze(self.adapter_sets[-1])
        self.adapter_sets.append(create_adapters(self.transformer, self.options.adapter_width, generator))
        self.num_frozen_encoders = len(self.list_encoder_adapters())

    def expand_solved_head(self, width: int) -> None:
        """Add zero rows to a head that the method computes in closed form, and that does not train.

        Args:
            width: The number of input features.
        """
        self.expand_head(width, None)
        self.head.requires_grad_(False)

    def list_encoder_adapters(self) -> list[nn.ModuleList | None]:
        """Return the adapter set of each encoder. None stands for the ViT without adapters."""
        return list(self.adapter_sets)

    def compute_frozen_features(self, pixel_values: Tensor, first: int) -> list[Tensor]:
        shared = self.precompute_batch_features(pixel_values)
        adapter_sets = self.list_encoder_adapters()[first:]
        return [compute_adapted_features(self.transformer, shared, adapters) for adapters in adapter_sets]

    def precompute_batch_features(self, pixel_values: Tensor) -> list[Tensor]:
        return compute_first_block_outputs(self.transformer, pixel_values)

    def compute_training_output(self, pixel_values: Tensor, shared: list[Tensor]) -> Output:
        assert self.temporary_head is not None
        features = compute_adapted_features(self.transformer, shared, self.adapter_sets[-1])
        return Output(features, self.temporary_head(features))


class AdapterMethod(Method):
    """Trains an `AdaptedClassifier` through a cosine head that exists only during the task."""

    takes_lora = False
    fixed_learning_rates: ClassVar = {"adam": (1e-3, 1e-1), "sgd": (0.025, 0.025)}

    def begin_task(self, task: Task, generator: torch.Generator) -> None:
        super().begin_task(task, generator)
        self.model.temporary_head = CosineHead(self.model.backbone.width, len(task.labels), generator)

    def end_task(self, encode: Encode) -> None:
        self.model.temporary_head = None
        super().end_task(encode)


class FirstTaskAdapterMethod(AdapterMethod):
    """Trains one adapter set on the first task, and nothing afterwards."""

    def training_images(self) -> LabeledImages | None:
        return None if self.task.first_label else self.task.train
