"""ResNets to train from scratch: those of transformers, with the stem and shortcuts of He et al. (2016) for CIFAR."""

from typing import Any

import torch
from torch import Tensor, nn
from transformers import (
    AutoConfig,
    AutoModelForImageClassification,
    ResNetConfig,
    ResNetForImageClassification,
    ViTImageProcessor,
)
from transformers.models.resnet.modeling_resnet import ResNetConvLayer

from hf_cflat.validation import check_choice

PREFIX = "scratch:"
DEFAULT_SIZE = 32
MAX_SMALL_STEM_SIZE = 64
CIFAR_STATISTICS: dict[str, Any] = {"image_mean": (0.5071, 0.4867, 0.4408), "image_std": (0.2675, 0.2565, 0.2761)}
ARCHITECTURES: dict[str, dict[str, Any]] = {
    f"{PREFIX}resnet18": {"hidden_sizes": [64, 128, 256, 512], "depths": [2, 2, 2, 2]},
    f"{PREFIX}resnet34": {"hidden_sizes": [64, 128, 256, 512], "depths": [3, 4, 6, 3]},
    f"{PREFIX}resnet32": {"hidden_sizes": [16, 32, 64], "depths": [5, 5, 5], "padded_shortcuts": True},
}


class ScratchResNetConfig(ResNetConfig):
    """The config of a ResNet that transformers' own class cannot express.

    Args:
        small_stem: Whether the stem is one 3 x 3 convolution of stride 1, without pooling.
        padded_shortcuts: Whether downsampling shortcuts pad with zeros instead of projecting.
    """

    model_type = "hf_cflat_resnet"
    small_stem: bool = True
    padded_shortcuts: bool = False


class PaddedShortcut(nn.Module):
    """A shortcut without weights that halves the resolution and doubles the channels."""

    def forward(self, hidden: Tensor) -> Tensor:
        """Return every second pixel, with as many zero channels appended.

        Args:
            hidden: A feature map of shape (batch, channels, height, width).
        """
        subsampled = hidden[:, :, ::2, ::2]
        return torch.cat([subsampled, torch.zeros_like(subsampled)], 1)


class ScratchResNet(ResNetForImageClassification):
    """transformers' ResNet with the configured stem and shortcuts.

    Args:
        config: The architecture.
    """

    config_class = ScratchResNetConfig

    def __init__(self, config: ScratchResNetConfig) -> None:
        super().__init__(config)
        self.loss_type = "ForImageClassification"  # Otherwise inferred from the class name.
        resnet: Any = self.resnet
        if config.small_stem:
            resnet.embedder.embedder = ResNetConvLayer(3, config.embedding_size, kernel_size=3)
            nn.init.kaiming_normal_(resnet.embedder.embedder.convolution.weight, mode="fan_out")
            resnet.embedder.pooler = nn.Identity()
        if config.padded_shortcuts:
            for stage in resnet.encoder.stages[1:]:
                stage.layers[0].shortcut = PaddedShortcut()


# Replaces the lazy entry that `import hf_cflat` registers.
AutoConfig.register(ScratchResNetConfig.model_type, ScratchResNetConfig, exist_ok=True)
AutoModelForImageClassification.register(ScratchResNetConfig, ScratchResNet)


def create_resnet(
    name: str, image_size: int | None, seed: int
) -> tuple[ResNetForImageClassification, ViTImageProcessor]:
    """Create a randomly initialized ResNet. It is of transformers' own class wherever that can express it.

    Args:
        name: A key of `ARCHITECTURES`.
        image_size: The side of the input in pixels, or None for `DEFAULT_SIZE`. It selects the stem.
        seed: Initializes the weights.

    Returns:
        The network in evaluation mode, and its image processor.

    Raises:
        InputError: If `name` is unknown.
    """
    check_choice("model_name_or_path", name, ARCHITECTURES)
    size, architecture = image_size or DEFAULT_SIZE, ARCHITECTURES[name]
    entries = {"layer_type": "basic", "embedding_size": architecture["hidden_sizes"][0], **architecture}
    small_stem = size <= MAX_SMALL_STEM_SIZE
    torch.manual_seed(seed)
    if small_stem or architecture.get("padded_shortcuts"):
        network: ResNetForImageClassification = ScratchResNet(ScratchResNetConfig(**entries, small_stem=small_stem))
    else:
        network = ResNetForImageClassification(ResNetConfig(**entries))
    return network.eval(), ViTImageProcessor(size={"height": size, "width": size}, **CIFAR_STATISTICS)
