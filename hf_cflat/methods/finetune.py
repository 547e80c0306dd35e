"""Naive fine-tuning."""

from hf_cflat.methods.base import Method, register_method


@register_method("finetune")
class Finetune(Method):
    """Trains on each task alone and stores no state: the baseline."""

    takes_known_classes = needs_two_classes = True
    backbone_lr_multiplier = 0.2
