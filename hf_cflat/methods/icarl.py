"""iCaRL: incremental classifier and representation learning."""

from hf_cflat.methods.base import register_method
from hf_cflat.methods.distillation import DistillingMethod
from hf_cflat.methods.replay import Replay


@register_method("icarl")
class ICaRL(DistillingMethod, Replay):
    """Replay, plus distillation from the previous task's model (Rebuffi et al., CVPR 2017).

    The distillation is the softmax form that the field's toolkits use, not the paper's per-class sigmoids.
    """
