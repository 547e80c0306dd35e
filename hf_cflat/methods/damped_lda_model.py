"""The model of `damped_lda`: a native classifier that trains through a temporary cosine head."""

from typing import Self

from torch import Tensor, nn
from torch.nn.functional import normalize

from hf_cflat.models import Classifier, Output
from hf_cflat.models.heads import disable_autocast

COSINE_SCALE = 16


class PrototypeHead(nn.Module):
    """A cosine classifier whose rows start at the class means.

    Args:
        means: The mean feature of each class.
    """

    def __init__(self, means: Tensor) -> None:
        super().__init__()
        self.weight = nn.Parameter(normalize(means))

    @disable_autocast
    def forward(self, features: Tensor) -> Tensor:
        """Return the scaled cosine between each feature and each row."""
        return COSINE_SCALE * normalize(features) @ normalize(self.weight).T


class DampedLDAClassifier(Classifier):
    """Between tasks, a plain `Classifier`. Between `attach_head` and `detach_head`, it trains through another head."""

    temporary_head: PrototypeHead
    updates_batch_norm = False
    """Whether training updates BatchNorm's statistics. Those of a few classes would not fit the other classes."""

    def attach_head(self, head: PrototypeHead) -> None:
        """Train through `head`, and exclude the linear head from training."""
        self.temporary_head = head
        self.head.requires_grad_(False)

    def detach_head(self) -> None:
        """Undo `attach_head`."""
        del self.temporary_head
        self.head.requires_grad_(True)

    def has_initial_batch_norm(self) -> bool:
        """Return whether a BatchNorm layer still has the statistics that it was initialized with."""
        variances = [layer.running_var for layer in self._find_batch_norms()]
        return any(variance is not None and variance.eq(1).all() for variance in variances)

    def compute_training_output(self, pixel_values: Tensor, shared: list[Tensor]) -> Output:
        """Return the features, and the temporary head's logits for the classes of the current task."""
        features = self.backbone(pixel_values)
        return Output(features, self.temporary_head(features))

    def train(self, mode: bool = True) -> Self:
        """Set the training mode, which includes BatchNorm only if `updates_batch_norm` is set."""
        super().train(mode)
        for layer in self._find_batch_norms():
            layer.training = mode and self.updates_batch_norm
        return self

    def _find_batch_norms(self) -> list[nn.modules.batchnorm._BatchNorm]:
        return [module for module in self.modules() if isinstance(module, nn.modules.batchnorm._BatchNorm)]
