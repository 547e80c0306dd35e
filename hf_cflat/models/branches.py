"""Splitting a backbone into a trunk and a last stage that can be copied."""

from collections.abc import Callable

from timm.models import ResNet
from torch import Tensor, nn

from hf_cflat.errors import InputError
from hf_cflat.models.backbone import Backbone, to_channels_last
from hf_cflat.vit import ALL_ROWS, Layout

Trunk = Callable[[Backbone, Tensor], Tensor]


class Branch(nn.Module):
    """Submodules that were moved out of a backbone's network.

    Attributes:
        source_names: Each child's former name in the network, under which its weights are saved.
    """

    source_names: dict[str, str]


class TransformerBranch(Branch):
    """A ViT's last block, final normalization and pooling.

    Args:
        block: The last block.
        norm: The final normalization.
        layout: The layout of the ViT's family.
        block_index: The block's former index.
    """

    def __init__(self, block: nn.Module, norm: nn.Module, layout: Layout, block_index: int) -> None:
        super().__init__()
        self.block = block
        self.norm = norm
        self.layout = layout
        self.source_names = {"block": f"{layout.blocks}.{block_index}", "norm": layout.final_norm}

    def forward(self, tokens: Tensor) -> Tensor:
        """Return features of shape (batch, width).

        Args:
            tokens: The trunk's output.
        """
        _, tokens = self.layout.forward_block(self.block, tokens, self.layout.read_rows)
        return self.layout.pool(self.norm(tokens))


class ResNetBranch(nn.Sequential, Branch):
    """A ResNet's last stage and average pooling.

    Args:
        stage: The last stage.
        stage_name: Its former name in the network.
    """

    def __init__(self, stage: nn.Module, stage_name: str) -> None:
        super().__init__(stage, nn.AdaptiveAvgPool2d(1), nn.Flatten())
        self.source_names = {"0": stage_name}


def cut_last_stage(backbone: Backbone) -> tuple[Trunk, Branch]:
    """Move the pretrained last stage out of `backbone`.

    Args:
        backbone: A ViT, DINOv2 or ResNet. It is modified in place.

    Returns:
        A function that runs the remaining trunk, and the last stage.

    Raises:
        InputError: If the network is of another family.
    """
    network, transformer = backbone.network, backbone.transformer
    if transformer:
        last_index = len(transformer.blocks) - 1
        branch = TransformerBranch(transformer.blocks[-1], transformer.final_norm, transformer.layout, last_index)
        del transformer.blocks[-1]
        network.set_submodule(transformer.layout.final_norm, nn.Identity())
        return _run_transformer_trunk, branch
    if isinstance(getattr(network, "timm_model", None), ResNet):
        stage_name, run_trunk = "timm_model.layer4", _run_timm_resnet_trunk
    elif hasattr(network, "resnet"):
        stage_name, run_trunk = f"resnet.encoder.stages.{len(network.resnet.encoder.stages) - 1}", _run_resnet_trunk
    else:
        raise InputError(
            f"{network.name_or_path} cannot be cut into a trunk and a branch. Use a ViT, DINOv2 or ResNet."
        )
    stage = network.get_submodule(stage_name)
    network.set_submodule(stage_name, nn.Identity())
    return run_trunk, ResNetBranch(stage, stage_name)


def _run_transformer_trunk(backbone: Backbone, pixel_values: Tensor) -> Tensor:
    assert backbone.transformer
    return backbone.transformer.run_blocks(backbone.transformer.embed(pixel_values), ALL_ROWS)


def _run_timm_resnet_trunk(backbone: Backbone, pixel_values: Tensor) -> Tensor:
    return backbone.network.timm_model.forward_features(to_channels_last(pixel_values))


def _run_resnet_trunk(backbone: Backbone, pixel_values: Tensor) -> Tensor:
    return backbone.network.resnet(to_channels_last(pixel_values)).last_hidden_state
