"""The default method: damped fine-tuning, drift-corrected class statistics, and a closed-form LDA head."""

import logging
import math
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar

import numpy as np
import torch
from accelerate.utils import broadcast
from torch import Tensor

from hf_cflat.data import LabeledImages, Task, in_chunks
from hf_cflat.distributed import all_reduce_max, is_distributed
from hf_cflat.methods.base import Batch, Encode, Method, register_method
from hf_cflat.methods.class_statistics import ClassStatistics, fit_drift
from hf_cflat.methods.damped_lda_model import DampedLDAClassifier, PrototypeHead
from hf_cflat.methods.extension import check_extension_task
from hf_cflat.methods.label_review import LabelReview, review_labels
from hf_cflat.methods.lda_state import STATISTICS_NAME, HeadFit, read_lda_state, write_lda_state
from hf_cflat.methods.mahalanobis import compute_margins
from hf_cflat.methods.settings import MethodSettings
from hf_cflat.methods.task_sample import TaskSample
from hf_cflat.methods.view_features import ViewFeatures
from hf_cflat.models import Classifier, Output
from hf_cflat.validation import FRACTION, POSITIVE, check_ranges

DRIFT_RIDGE = 2.0
MAX_UPDATE_DIVISOR = 20
"""A task skips training if `full_update_share` would divide its update by more than this."""
BACKTRACK_FACTOR, MAX_BACKTRACK_COUNT = 0.7, 20
HEAD_LEARNING_RATE = 1e-3
MIN_EPOCH_COUNT, MAX_EPOCH_COUNT = 5, 15
TARGET_DRAW_COUNT = 1_600
"""A small task gets more epochs, until it has drawn this many training images: 50 steps of 32."""

logger = logging.getLogger("hf_cflat")


@dataclass
class DampedLDAOptions:
    """The `method_options` of `damped_lda`.

    Args:
        update_fraction: The fraction of its change of the weights that a task after the first applies.
        max_drift: The farthest that such a task may move features, in units of the within-class standard deviation.
        full_update_share: For a task with a smaller share of all classes, both limits are reduced in proportion.
            With constant limits, the drift error of the first classes would grow with every task.
        train_backbone: False freezes the backbone, so that a task only updates the statistics and the head.
    """

    update_fraction: float = 0.4
    max_drift: float = 0.7
    full_update_share: float = 0.2
    train_backbone: bool = True

    def __post_init__(self) -> None:
        check_ranges(self, update_fraction=FRACTION, max_drift=POSITIVE, full_update_share=FRACTION)


@register_method("damped_lda")
class DampedLDA(Method):
    """Stores class statistics and no images. docs/algorithms.md gives the algorithm.

    Args:
        model: A `DampedLDAClassifier`.
        config: The run's settings.
    """

    model_class: ClassVar[type[Classifier]] = DampedLDAClassifier
    options_class: ClassVar[type] = DampedLDAOptions
    takes_known_classes = True
    backbone_lr_multiplier = 2.0
    files = (STATISTICS_NAME,)
    reference_images: LabeledImages | None = None
    """Images of an extended checkpoint's own classes. The runner sets them before `begin_task`."""
    sampled_images: LabeledImages
    """The current task's images that are encoded both before and after training."""
    label_review: LabelReview
    """The review of `sampled_images`. `end_task` sets it."""

    def __init__(self, model: Classifier, config: MethodSettings) -> None:
        super().__init__(model, config)
        self.statistics = ClassStatistics.create_empty(model.feature_width, len(model.class_names))
        self.head_fit = HeadFit()

    def check(self, tasks: list[Task]) -> None:
        """Validate the tasks of an extended checkpoint."""
        for task in tasks if self.statistics.original_count else ():
            check_extension_task(task, self.model.class_names[: self.statistics.original_count])

    def drop_unused_images(self, task: Task) -> Task:
        """Drop the training images of an extended checkpoint's own classes."""
        original_count = self.statistics.original_count
        return task.drop_training_classes(original_count) if original_count else task

    def begin_task(self, task: Task, generator: torch.Generator) -> None:
        """Encode a sample of the task's images and, if the task can be trained, attach a temporary head."""
        super().begin_task(task, generator)
        self.model.to(self.device)
        self.statistics = self.statistics.to(self.device)
        self._sample = TaskSample.draw(task.train.labels, generator)
        has_objective = len(task.present_labels) > 1 and bool(self._sample.is_validation.any())
        self._is_training = self.options.train_backbone and has_objective and not self.statistics.original_count
        class_share = len(task.present_labels) / len(self.model.class_names)
        self._update_divisor = max(self.options.full_update_share / class_share, 1)
        if self._is_training and self._update_divisor > MAX_UPDATE_DIVISOR:
            self._is_training = False
            logger.info(
                f"Task {task.index} keeps the backbone: it has only {len(task.present_labels)} of "
                f"{len(self.model.class_names)} classes. To train it, lower full_update_share in method_options."
            )
        self.sampled_images = task.train.select(np.flatnonzero(self._sample.is_sampled))
        self._is_validation = torch.from_numpy(self._sample.is_validation[self._sample.is_sampled])
        self._previous_views = ViewFeatures.compute(self.encode, self.sampled_images, is_augmented=self._is_training)
        if not self._is_training:
            return

        weights = self.model.backbone.state_dict()
        self._previous_weights = {name: weight.to("cpu", copy=True) for name, weight in weights.items()}
        views = self._previous_views.select_images(~self._is_validation)
        empty = ClassStatistics.create_empty(self.model.feature_width)
        self._task_statistics = empty.add_features(views.test_features, views.labels.unique(return_inverse=True)[1])
        self.model.attach_head(PrototypeHead(self._task_statistics.means[:, : self.model.backbone.width]))
        self.model.updates_batch_norm = task.first_label == 0 and self.model.has_initial_batch_norm()

    def training_images(self) -> LabeledImages | None:
        """Return the images that are not held out, or None if the task cannot be trained and validated."""
        return self.task.train.select(np.flatnonzero(~self._sample.is_validation)) if self._is_training else None

    def get_training_defaults(self) -> dict[str, float]:
        """Return the temporary head's learning rate, and an epoch count that is larger for a small task."""
        epoch_count = math.ceil(TARGET_DRAW_COUNT / np.count_nonzero(~self._sample.is_validation))
        epoch_count = min(max(epoch_count, MIN_EPOCH_COUNT), MAX_EPOCH_COUNT)
        return {"head_learning_rate": HEAD_LEARNING_RATE, "num_train_epochs": epoch_count}

    def loss(self, output: Output, batch: Batch) -> Tensor:
        """Return the cross-entropy of the temporary head."""
        return self.cross_entropy(output.logits, torch.bucketize(batch["labels"], self._present_labels))

    @torch.no_grad()
    def end_task(self, encode: Encode) -> None:
        """Update the backbone and the statistics, and solve for the head."""
        head, views = (self.model.head.weight, self.model.head.bias), self._previous_views.select_test_views()
        calibration = self.head_fit.calibration
        self.label_review = review_labels(self.statistics, calibration, head, views.features, views.labels)
        updated_views = self._update_backbone(encode) if self._is_training else None
        self._previous_weights = {}
        views, is_validation = (updated_views, self._is_validation) if updated_views else (views, None)
        statistics = self.statistics
        for chunk in in_chunks(self.task.train.select(np.flatnonzero(~self._sample.is_sampled))):
            statistics = statistics.add_features(encode(chunk), torch.from_numpy(chunk.labels))
        reference = encode(self.reference_images) if self.reference_images else None
        # The fit leaves out one test view at a time, so it needs statistics that have these views at full weight.
        sample = (views.test_features, views.labels)
        self.head_fit = self.head_fit.update(head, statistics.add_features(*sample), sample, is_validation, reference)
        statistics = views.add_to_statistics(statistics)
        weight, bias = self.head_fit.solve_head(head, statistics, self.model.task_sizes)
        self.model.head.load_state_dict({"weight": weight, "bias": bias})
        self.statistics = statistics
        if is_distributed():
            broadcast([*vars(statistics).values(), *self.model.head.state_dict().values()])

    def _update_backbone(self, encode: Encode) -> ViewFeatures | None:
        """Apply the damped update and return the sample's new features, or return None if it fails validation."""
        self.model.detach_head()
        if self.task.first_label:
            self._scale_update(self.options.update_fraction / self._update_divisor)
            self._limit_drift(encode, self.options.max_drift / self._update_divisor)

        views = ViewFeatures.compute(encode, self.sampled_images, is_augmented=True)
        device = self.statistics.means.device
        drift = fit_drift(self._previous_views.features.to(device), views.features.to(device), DRIFT_RIDGE)
        corrected = self.statistics.apply_drift(drift)
        # These are the two possible outcomes, so only the updated backbone gets the augmented views.
        is_improved = views.features.isfinite().all() and is_improvement(
            self._validate(self.statistics, self._previous_views.select_test_views()), self._validate(corrected, views)
        )
        (is_rejected,) = all_reduce_max(int(not is_improved))
        if is_rejected:
            logger.info(f"Task {self.task.index} keeps the backbone: the update did not improve on held-out images.")
            self.model.backbone.load_state_dict(self._previous_weights)
            return None
        self.statistics = corrected
        return views

    def _scale_update(self, factor: float) -> None:
        """Multiply the task's change of the backbone's parameters by `factor`."""
        for name, weight in self.model.backbone.named_parameters():
            weight.lerp_(self._previous_weights[name].to(weight.device), 1 - factor)

    def _limit_drift(self, encode: Encode, max_drift: float) -> None:
        """Shorten the update until it moves the validation features by at most `max_drift`.

        The drift of the old classes can only be estimated, so it must be small relative to their spread.
        """
        images = self.task.train.select(np.flatnonzero(self._sample.is_validation))
        previous_features = self._previous_views.test_features[self._is_validation]
        spreads = [
            part.compute_spread() for part in (self.statistics, self._task_statistics) if part.degrees_of_freedom
        ]
        max_distance = max_drift * min(spreads)
        for _ in range(MAX_BACKTRACK_COUNT):
            distance = (encode(images) - previous_features).square().sum(1).mean().sqrt().item()
            (is_too_far,) = all_reduce_max(int(distance > max_distance))
            if not is_too_far:
                return
            self._scale_update(BACKTRACK_FACTOR)

    def _validate(self, statistics: ClassStatistics, views: ViewFeatures) -> Tensor:
        """Return the margins of the validation images among all classes, for a head fitted without these images."""
        statistics = views.select_images(~self._is_validation).add_to_statistics(statistics)
        validation = views.select_images(self._is_validation)
        return compute_margins(statistics, statistics.estimate_shrinkage(), validation.test_features, validation.labels)

    def save(self, directory: Path) -> None:
        """Write the class statistics and the head's fit."""
        write_lda_state(directory, self.statistics, self.head_fit)

    def load(self, directory: Path) -> None:
        """Read the class statistics and the head's fit."""
        self.statistics, self.head_fit = read_lda_state(directory)


def is_improvement(previous_margins: Tensor, margins: Tensor) -> bool:
    """Return whether the mean margin rose, and the accuracy fell by at most one standard error.

    Args:
        previous_margins: The margins of the validation images under the previous backbone.
        margins: Their margins under the updated backbone.
    """
    changes = (margins > 0).int() - (previous_margins > 0).int()
    return bool(margins.mean() > previous_margins.mean() and changes.sum() >= -changes.abs().sum().sqrt())
