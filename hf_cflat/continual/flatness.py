"""The flatness of a classifier's cross-entropy, on a sample of images.

It covers the weights that the method has not frozen. Prototypes, random projections and BatchNorm's statistics are
constants, even with `all_weights`.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

from hf_cflat.compat import disable_tf32
from hf_cflat.data import LabeledImages
from hf_cflat.diagnostics import FlatnessConfig, measure_flatness
from hf_cflat.errors import InputError
from hf_cflat.models import Classifier
from hf_cflat.validation import COUNT, check_ranges


@dataclass
class TaskFlatnessConfig(FlatnessConfig):
    """The settings of `measure_task_flatness`. Each field's `help` documents it."""

    num_images: int = field(default=256, metadata={"help": "Number of images on which the loss is computed."})
    images_per_pass: int = field(default=16, metadata={"help": "Batch size. It affects memory, not the metrics."})
    all_weights: bool = field(default=False, metadata={"help": "Include the weights that the method has frozen."})

    def __post_init__(self) -> None:
        super().__post_init__()
        check_ranges(self, num_images=COUNT, images_per_pass=COUNT)


def measure_task_flatness(model: Classifier, images: LabeledImages, config: TaskFlatnessConfig) -> dict[str, Any]:
    """Measure the flatness of a classifier's mean cross-entropy, in fp32 and eval mode.

    Args:
        model: The classifier.
        images: The images to sample from, with the model's labels. Those with a negative label are skipped.
        config: The settings.

    Returns:
        The `task` index, the settings and the metrics of `measure_flatness`.
    """
    weights = [weight for weight in model.parameters() if weight.requires_grad or config.all_weights]
    if not weights:
        raise InputError("This method has frozen every weight. Set all_weights=True to include them.")
    rows = np.random.RandomState(config.seed).permutation(np.flatnonzero(images.labels >= 0))[: config.num_images]
    sample = images.select(np.sort(rows))
    sample.verify(model.class_names)
    batches = [
        range(start, min(start + config.images_per_pass, len(sample)))
        for start in range(0, len(sample), config.images_per_pass)
    ]
    pixel_values = [torch.cat(sample.preprocess(batch, model.preprocessing)) for batch in batches]
    labels, device = torch.tensor(sample.labels), weights[0].device

    def compute_losses() -> Iterator[Tensor]:
        for batch_pixels, batch_labels in zip(pixel_values, labels.split(config.images_per_pass), strict=True):
            # The complete forward pass, because cached features would not depend on the weights.
            logits = model(batch_pixels.to(device)).logits
            yield cross_entropy(logits, batch_labels.to(device), reduction="sum") / len(sample)

    model.eval()
    with _enable_fp32_gradients(weights):
        metrics = measure_flatness(weights, compute_losses, config)
    return {"task": len(model.task_sizes) - 1, **vars(config), "num_images": len(sample), **metrics}


@contextmanager
def _enable_fp32_gradients(weights: list[torch.nn.Parameter]) -> Iterator[None]:
    with ExitStack() as stack:
        stack.enter_context(torch.autocast(weights[0].device.type, enabled=False))
        # TF32, the default for a GPU's convolutions, would round a small perturbation away.
        stack.enter_context(disable_tf32())
        for weight in weights:
            stack.callback(weight.requires_grad_, weight.requires_grad)
            weight.requires_grad_(True)
        yield
