"""WA: weight alignment."""

from hf_cflat.methods.base import Encode, register_method
from hf_cflat.methods.icarl import ICaRL


@register_method("wa")
class WeightAlignment(ICaRL):
    """iCaRL, followed by rescaling the head to remove its bias towards the new classes (Zhao et al., CVPR 2020)."""

    def end_task(self, encode: Encode) -> None:
        self.align_head()
        super().end_task(encode)
