"""A task's default learning rates and length.

No fixed learning rate suits all checkpoints: their weights differ 15-fold in magnitude, and so do their features. One
that barely changes a ResNet destroys a DINOv2.
"""

from typing import NamedTuple

import numpy as np
import torch

from hf_cflat.continual.config import DEFAULT_EPOCH_COUNT, ContinualConfig
from hf_cflat.methods import Method


class LearningRateDefaults(NamedTuple):
    """The constants of the estimate for one kind of optimizer.

    Args:
        weight_fraction: The backbone's learning rate, as a fraction of the median RMS of its weight matrices.
        logit_step: Approximately how far one step of the head can move a logit.
        feature_norm_order: The norm that bounds that move. Adam scales each weight's step, and clipped SGD all at once.
        from_scratch: The learning rate of a network with random weights.
    """

    weight_fraction: float
    logit_step: float
    feature_norm_order: int
    from_scratch: float


DEFAULTS_BY_OPTIMIZER = {
    "adam": LearningRateDefaults(weight_fraction=5e-4, logit_step=1.0, feature_norm_order=1, from_scratch=2e-3),
    "sgd": LearningRateDefaults(weight_fraction=0.1, logit_step=3.0, feature_norm_order=2, from_scratch=0.1),
}
LORA_LR_MULTIPLIER = 20
"""A low-rank update is a product of two small factors, so it needs larger steps to move the weights as far."""
FEATURE_SAMPLE_SIZE = 32


def fill_training_defaults(args: ContinualConfig, method: Method) -> None:
    """Set the learning rates and the length of a task, where the user has not.

    Args:
        args: The task's own settings, which are updated in place.
        method: The method, after `begin_task`. Its `get_training_defaults` takes precedence over the estimates.
    """
    defaults = method.get_training_defaults()
    if args.num_train_epochs is None:
        args.num_train_epochs = defaults.get("num_train_epochs", DEFAULT_EPOCH_COUNT)
        if args.max_steps < 0:
            args.max_steps = int(defaults.get("max_steps", args.max_steps))
    head_learning_rate = args.learning_rate
    if args.learning_rate is None:
        if not defaults.keys() >= {"learning_rate", "head_learning_rate"}:
            defaults = estimate_learning_rates(method, args) | defaults
        args.learning_rate, head_learning_rate = defaults["learning_rate"], defaults["head_learning_rate"]
    args.head_learning_rate = args.head_learning_rate or head_learning_rate


@torch.no_grad()
def estimate_learning_rates(method: Method, args: ContinualConfig) -> dict[str, float]:
    """Return a `learning_rate` from the magnitude of the weights, and a `head_learning_rate` from that of the features.

    Args:
        method: The method, after `begin_task`.
        args: The task's settings.
    """
    optimizer = "sgd" if args.optim == "sgd" else "adam"
    defaults = DEFAULTS_BY_OPTIMIZER[optimizer]
    if method.fixed_learning_rates:
        backbone_rate, head_rate = method.fixed_learning_rates[optimizer]
    elif args.is_from_scratch:
        backbone_rate = head_rate = defaults.from_scratch
    else:
        matrices = [weight for weight in method.model.backbone.parameters() if weight.ndim > 1]
        weight_rms = torch.stack([matrix.square().mean().sqrt() for matrix in matrices]).median().item()
        multiplier = method.backbone_lr_multiplier * (LORA_LR_MULTIPLIER if args.lora_rank else 1)
        images = method.task.train
        features = method.encode(images.select(np.arange(0, len(images), len(images) // FEATURE_SAMPLE_SIZE + 1)))
        feature_norm = features.norm(defaults.feature_norm_order, dim=1).mean().clamp(min=1).item()
        backbone_rate = _round_to_two_digits(defaults.weight_fraction * multiplier * weight_rms)
        head_rate = _round_to_two_digits(defaults.logit_step / feature_norm)
    return {"learning_rate": backbone_rate, "head_learning_rate": head_rate}


def _round_to_two_digits(value: float) -> float:
    return float(f"{value:.2g}")
