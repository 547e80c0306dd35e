"""LwF: learning without forgetting."""

from dataclasses import dataclass

from hf_cflat.methods.base import register_method
from hf_cflat.methods.distillation import DistillingMethod
from hf_cflat.methods.finetune import Finetune
from hf_cflat.validation import NON_NEGATIVE, check_ranges


@dataclass
class DistillationOptions:
    """The options of LwF.

    Args:
        distillation_weight: λ, the weight of the distillation loss.
    """

    distillation_weight: float = 3.0

    def __post_init__(self) -> None:
        check_ranges(self, distillation_weight=NON_NEGATIVE)


@register_method("lwf")
class LwF(DistillingMethod, Finetune):
    """Fine-tuning, plus distillation of the old classes' logits on the task's images (Li and Hoiem, ECCV 2016)."""

    options_class = DistillationOptions
    takes_known_classes = False  # The cross-entropy would train logits that the distillation keeps unchanged.

    def get_distillation_weight(self) -> float:
        return self.options.distillation_weight
