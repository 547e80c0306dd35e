"""A backbone with an expandable linear head, and the base class of every method's model."""

from pathlib import Path
from typing import Any, ClassVar, NamedTuple, Self, TypeVar

import torch
from torch import Tensor, nn
from transformers.utils import CONFIG_NAME, SAFE_WEIGHTS_NAME

from hf_cflat import compat
from hf_cflat.models.backbone import Backbone
from hf_cflat.models.heads import LinearHead
from hf_cflat.models.networks import MODEL_TYPE as MODEL_TYPE
from hf_cflat.models.preprocessing import Preprocessing
from hf_cflat.models.transformers_logging import suppress_transformers_logging
from hf_cflat.models.weights import export_weights
from hf_cflat.serialization import write_json, write_tensors

ModuleT = TypeVar("ModuleT", bound=nn.Module)


class Output(NamedTuple):
    """A classifier's output.

    Attributes:
        features: The head's input, of shape (batch, feature count).
        logits: The class scores, of shape (batch, class count).
        auxiliary: Any other tensor that a method's loss needs.
    """

    features: Tensor
    logits: Tensor
    auxiliary: Tensor | None = None


class Classifier(compat.ActivationCheckpointingMixin, nn.Module):
    """Scores images against `class_names`. It has no head until `add_classes` is called.

    A subclass avoids repeated work in two ways. `precompute_batch_features` runs once per training batch, however many
    passes follow. `compute_frozen_features` runs the encoders that never change again, once per test image.

    Args:
        backbone: The feature extractor.
        preprocessing: The checkpoint's test transform.
        options: An instance of the method's `options_class`.

    Attributes:
        feature_width: The number of inputs of the head that `expand_for_task` builds, unless it is overridden.
    """

    is_transformers_native: ClassVar[bool] = True
    """Whether the model is only the backbone and a linear head, and is saved as a transformers classifier."""
    reads_pixels = True
    """Whether `classify` needs `pixel_values` besides the frozen features."""
    num_frozen_encoders = 0
    """The number of tensors that `compute_frozen_features` returns from index 0."""
    head: LinearHead

    def __init__(self, backbone: Backbone, preprocessing: Preprocessing, options: Any = None) -> None:
        super().__init__()
        self.backbone = backbone
        self.preprocessing = preprocessing
        self.options = options
        self.feature_width = backbone.width
        self.class_names: list[str] = []
        self.task_sizes: list[int] = []
        self._frozen_modules: list[nn.Module] = []

    def forward(self, pixel_values: Tensor, shared: list[Tensor] | None = None) -> Output:
        """Return the prediction, or the output to train on.

        Args:
            pixel_values: A batch of shape (batch, 3, size, size).
            shared: For training, the result of `precompute_batch_features`.
        """
        if shared is not None:
            return self.compute_training_output(pixel_values, shared)
        return self.classify(self.compute_frozen_features(pixel_values, 0), pixel_values)

    def compute_frozen_features(self, pixel_values: Tensor, first: int) -> list[Tensor]:
        """Return the features of the frozen encoders, which the caller may cache across tasks.

        Args:
            pixel_values: A batch of test images.
            first: The index of the first encoder to run.
        """
        return []

    def classify(self, frozen_features: list[Tensor], pixel_values: Tensor) -> Output:
        """Return the prediction.

        Args:
            frozen_features: The features of all frozen encoders.
            pixel_values: The batch. It may be empty if `reads_pixels` is false.
        """
        features = self.backbone(pixel_values)
        return Output(features, self.head(features))

    def precompute_batch_features(self, pixel_values: Tensor) -> list[Tensor]:
        """Return the tensors that depend on no trainable weight, and that all passes of a step share.

        Args:
            pixel_values: A batch of training images.
        """
        return []

    def compute_training_output(self, pixel_values: Tensor, shared: list[Tensor]) -> Output:
        """Return the output that the method's loss reads.

        Args:
            pixel_values: A batch of training images.
            shared: The result of `precompute_batch_features`.
        """
        return self.classify([], pixel_values)

    def add_classes(self, names: list[str], generator: torch.Generator, random_head: bool = False) -> None:
        """Expand the model by one task.

        Args:
            names: The task's new classes.
            generator: The source of the new weights.
            random_head: Whether a linear head's new rows are random. Otherwise they are zero.
        """
        self.class_names = [*self.class_names, *names]
        self.task_sizes = [*self.task_sizes, len(names)]
        self.expand_for_task(generator, generator if random_head else None)

    def expand_for_task(self, generator: torch.Generator, head_generator: torch.Generator | None) -> None:
        """Add the modules that the last entry of `task_sizes` needs. Loading calls this before it reads the weights.

        Args:
            generator: The source of the new weights.
            head_generator: The source of the head's new rows, or None for zeros.
        """
        self.expand_head(self.feature_width, head_generator)

    def expand_head(self, width: int, generator: torch.Generator | None) -> None:
        """Replace the head by one for all `class_names` that keeps the previous weights.

        Args:
            width: The number of input features.
            generator: The source of the new weights, or None for zeros.
        """
        head = LinearHead(width, len(self.class_names), generator)
        if len(self.task_sizes) > 1:
            head.copy_weights_from(self.head)
        self.head = head

    def freeze(self, module: ModuleT) -> ModuleT:
        """Disable a submodule's gradients and keep it in evaluation mode permanently.

        Args:
            module: The submodule.

        Returns:
            `module`.
        """
        self._frozen_modules.append(module)
        return module.requires_grad_(False).eval()

    def train(self, mode: bool = True) -> Self:
        """Set the training mode of all modules but the frozen ones.

        Args:
            mode: True for training, False for evaluation.
        """
        super().train(mode)
        for module in self._frozen_modules:
            module.eval()
        return self

    def has_batch_norm(self) -> bool:
        """Return whether any submodule is a BatchNorm layer."""
        return any(isinstance(module, nn.modules.batchnorm._BatchNorm) for module in self.modules())

    def activation_checkpointing_enable(self, **options: Any) -> None:
        """Recompute the backbone's activations in backward. The Trainer calls this.

        Args:
            **options: The arguments of `PreTrainedModel.activation_checkpointing_enable`.
        """
        compat.enable_activation_checkpointing(self.backbone.network, **options)
        if self.backbone.transformer:
            self.backbone.transformer.recompute = True

    def save(self, directory: Path) -> None:
        """Write config.json, model.safetensors and preprocessor_config.json.

        Args:
            directory: An existing directory.
        """
        self.preprocessing.save(directory)
        if self.is_transformers_native:
            with self.backbone.attach_head(self.head, self.class_names) as network, suppress_transformers_logging():
                network.save_pretrained(directory)
            return
        # With our own model type, a loader without this package fails instead of predicting without the method's parts.
        config = {
            "model_type": MODEL_TYPE,
            "id2label": dict(enumerate(self.class_names)),
            "task_sizes": self.task_sizes,
            "backbone_config": self.backbone.export_config(),
            **compat.get_timm_processor_config(self.preprocessing.processor),
        }
        write_json(directory / CONFIG_NAME, config)
        write_tensors(directory / SAFE_WEIGHTS_NAME, export_weights(self, self.backbone))
