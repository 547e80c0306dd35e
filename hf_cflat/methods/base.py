"""The base class of all methods, and their registry."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, Protocol, TypeVar

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

from hf_cflat.data import LabeledImages, Task, in_chunks
from hf_cflat.methods.settings import MethodSettings
from hf_cflat.models import Classifier, Output

Batch = dict[str, Any]
"""`pixel_values`, `labels`, the `rows` in `Method.training_images`, and whatever `Method.prepare_batch` adds."""


class Encode(Protocol):
    """Computes the model's features in eval mode."""

    def __call__(self, images: LabeledImages, is_augmented: bool = False) -> Tensor:
        """Return one row for each image, on the CPU.

        Args:
            images: The images, to which the test transform is applied.
            is_augmented: Whether to apply the training augmentation too. The same row then gets the same crop.
        """


@dataclass
class NoOptions:
    """The `options_class` of a method without options."""


class Method:
    """Defines the training data, the loss, and the work at the start and the end of a task. It never calls `backward`.

    Args:
        model: An instance of `model_class`, with the classes of all earlier tasks, on the training device.
        config: The run's settings.
    """

    model_class: ClassVar[type[Classifier]] = Classifier
    options_class: ClassVar[type] = NoOptions
    """A dataclass with defaults, filled from the setting `method_options`."""
    takes_lora: ClassVar[bool] = True
    """Whether the backbone can be trained by LoRA."""
    takes_known_classes: ClassVar[bool] = False
    """Whether a task may contain more images of classes from earlier tasks."""
    needs_two_classes: ClassVar[bool] = False
    """Whether the method learns only from the task's own logits, so that it must reject a task of one class."""
    files: ClassVar[tuple[str, ...]] = ()
    """The files that `save` writes and that are uploaded to the Hub."""
    image_files: ClassVar[tuple[str, ...]] = ()
    """The files that `save` writes and that contain training images. They are exported only on request."""
    backbone_lr_multiplier: ClassVar[float] = 1.0
    """Multiplies the learning rate that is estimated for the backbone."""
    fixed_learning_rates: ClassVar[dict[str, tuple[float, float]]] = {}
    """For a method that trains new weights only: their default learning rate and the head's, for "adam" and "sgd"."""

    task: Task
    """The current task. `begin_task` sets it."""
    encode: Encode
    """Computes features with the current model. The runner sets it before `begin_task`. All ranks must call it."""

    def __init__(self, model: Classifier, config: MethodSettings) -> None:
        self.model: Any = model
        self.device = next(model.parameters()).device
        self.config = config
        self.options: Any = config.parse_options(self.options_class)

    def check(self, tasks: list[Task]) -> None:
        """Raise `InputError`, before any training, if the method cannot learn all the tasks.

        Args:
            tasks: The remaining tasks of the run, in order.
        """

    def drop_unused_images(self, task: Task) -> Task:
        """Return a task without the training images that the method skips, so that they are not recorded as trained.

        Args:
            task: A task of the run, which has not begun.
        """
        return task

    def begin_task(self, task: Task, generator: torch.Generator) -> None:
        """Expand the model for a task. It is called again when the task is resumed.

        Args:
            task: The task to learn.
            generator: The only permitted source of randomness, so that a resumed run draws the same values.
        """
        self.task = task
        self._present_labels = torch.tensor(task.present_labels, device=self.device)
        self.model.add_classes(task.class_names, generator, self.config.head_init == "uniform")

    def training_images(self) -> LabeledImages | None:
        """Return the training images of the current task, or None to skip training."""
        return self.task.train

    def get_training_defaults(self) -> dict[str, float]:
        """Return the method's defaults for the current task. They apply to the settings that the user left unset.

        A `learning_rate` from the user is also the default of `head_learning_rate`.

        Returns:
            Any of the keys `learning_rate`, `head_learning_rate`, `num_train_epochs` and `max_steps`.
        """
        return {}

    def prepare_batch(self, batch: Batch) -> Batch:
        """Return the batch with any values that do not depend on the trainable weights, such as a teacher's logits.

        It runs once per batch, without gradients, however many passes follow.

        Args:
            batch: `pixel_values`, `labels` and `rows`, on the training device.
        """
        return batch

    def loss(self, output: Output, batch: Batch) -> Tensor:
        """Return the batch's mean loss. It runs up to four times per step, so it must have no side effects.

        The default is the cross-entropy over the task's own classes. Over all classes, it would teach the model that
        the others never occur.

        Args:
            output: The model's `features` and `logits`.
            batch: The result of `prepare_batch`.
        """
        task, labels = self.task, batch["labels"]
        if not task.known_labels:
            return self.cross_entropy(output.logits[:, -len(task.class_names) :], labels - task.first_label)
        present_labels = self._present_labels
        return self.cross_entropy(output.logits[:, present_labels], torch.bucketize(labels, present_labels))

    def end_task(self, encode: Encode) -> None:
        """Finish the task, after training and before evaluation.

        Args:
            encode: Computes features with the trained model.
        """

    def compute_other_scores(self, features: Tensor) -> dict[str, Tensor]:
        """Return the class scores of additional classifiers, by name. They are reported beside the model's head.

        Args:
            features: The features of a batch of test images.
        """
        return {}

    def get_exemplars(self) -> LabeledImages | None:
        """Return the stored images of earlier tasks, or None if the method stores no images."""
        return None

    def save(self, directory: Path) -> None:
        """Write the state that later tasks need, other than the model.

        Args:
            directory: The directory in which to write `files` and `image_files`.
        """

    def load(self, directory: Path) -> None:
        """Read the state that `save` wrote.

        Args:
            directory: The directory that contains `files` and, unless the task was shared without them, `image_files`.
        """

    def cross_entropy(self, logits: Tensor, labels: Tensor) -> Tensor:
        """Return the mean cross-entropy, with the run's label smoothing.

        Args:
            logits: One row of logits per image.
            labels: The column index of each image's class.
        """
        return cross_entropy(logits, labels, label_smoothing=self.config.label_smoothing_factor)

    def compute_class_sums(self, encode: Callable[[LabeledImages], Tensor]) -> Tensor:
        """Return, for each known class, the fp64 sum of the features of its training images in the current task.

        Args:
            encode: Computes the features.
        """
        sums = torch.zeros((), dtype=torch.float64)
        for chunk in in_chunks(self.task.train):
            features = encode(chunk).double()
            chunk_sums = features.new_zeros(self.task.labels.stop, features.shape[1])
            sums = sums + chunk_sums.index_add_(0, torch.from_numpy(chunk.labels), features)
        return sums

    def count_class_images(self) -> Tensor:
        """Return, for each known class, the number of its training images in the current task."""
        return torch.from_numpy(self.task.train.labels).bincount(minlength=self.task.labels.stop)


METHODS: dict[str, type[Method]] = {}
"""The registered methods, by lowercase name."""
MethodType = TypeVar("MethodType", bound=type[Method])


def register_method(name: str) -> Callable[[MethodType], MethodType]:
    """Return a class decorator that adds a `Method` subclass to the registry.

    Args:
        name: The value of the setting `method` that selects the class. It is case-insensitive.
    """

    def register_class(method_class: MethodType) -> MethodType:
        METHODS[name.lower()] = method_class
        return method_class

    return register_class
