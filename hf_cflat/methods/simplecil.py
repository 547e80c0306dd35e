"""SimpleCIL: class prototypes under a frozen backbone."""

from pathlib import Path
from typing import ClassVar

import torch
from torch import Tensor
from torch.nn.functional import normalize, pad

from hf_cflat.data import LabeledImages, Task
from hf_cflat.errors import InputError
from hf_cflat.formats.migrations import is_missing_in_format_v1
from hf_cflat.methods.base import Encode, Method, register_method
from hf_cflat.methods.settings import MethodSettings
from hf_cflat.models import Backbone, Classifier, Output, Preprocessing
from hf_cflat.serialization import read_tensors, write_tensors

SUMS_NAME = "class_sums.safetensors"


class FrozenClassifier(Classifier):
    """A frozen backbone with a linear head.

    Args:
        backbone: The feature extractor.
        preprocessing: The backbone's image preprocessing.
        options: Unused.
    """

    reads_pixels = False
    num_frozen_encoders = 1

    def __init__(self, backbone: Backbone, preprocessing: Preprocessing, options: object) -> None:
        super().__init__(backbone, preprocessing, options)
        self.freeze(self.backbone)

    def compute_frozen_features(self, pixel_values: Tensor, first: int) -> list[Tensor]:
        return [] if first else [self.backbone(pixel_values)]

    def classify(self, frozen_features: list[Tensor], pixel_values: Tensor) -> Output:
        return Output(frozen_features[0], self.head(frozen_features[0]))


@register_method("simplecil")
class SimpleCIL(Method):
    """Predicts the class whose mean frozen feature has the highest cosine similarity (Zhou et al., IJCV 2024).

    The feature's norm does not change the argmax, so the head is an ordinary linear layer with unit-norm rows.
    """

    model_class: ClassVar[type[Classifier]] = FrozenClassifier
    takes_lora = False
    takes_known_classes = True
    files = (SUMS_NAME,)
    encoder_count: ClassVar[int] = 1
    """The number of encoders whose features the model concatenates."""

    def __init__(self, model: Classifier, config: MethodSettings) -> None:
        super().__init__(model, config)
        width = self.encoder_count * self.model.backbone.width
        self.sums = torch.zeros(len(self.model.class_names), width, dtype=torch.float64)

    def check(self, tasks: list[Task]) -> None:
        for label in {label for task in tasks for label in task.known_labels if label < len(self.sums)}:
            if not self.sums[label].any():
                raise InputError(
                    f"Class {self.model.class_names[label]!r} was saved without {SUMS_NAME}, so it cannot take more "
                    "images. Remove them from the dataset, or train a new model on all images of that class."
                )

    def training_images(self) -> LabeledImages | None:
        return None

    @torch.no_grad()
    def end_task(self, encode: Encode) -> None:
        self.sums = pad(self.sums, (0, 0, 0, len(self.task.labels))) + self.compute_class_sums(encode)
        changed_labels = self.task.present_labels
        self.model.head.weight[changed_labels] = normalize(self.sums[changed_labels]).to(self.model.head.weight)

    def save(self, directory: Path) -> None:
        write_tensors(directory / SUMS_NAME, {"sums": self.sums})

    def load(self, directory: Path) -> None:
        if not is_missing_in_format_v1(directory / SUMS_NAME):
            self.sums = read_tensors(directory / SUMS_NAME)["sums"]
