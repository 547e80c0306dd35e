"""Converting checkpoints that have no usable classifier class to an equivalent architecture that has one.

The saved tasks then load in an unmodified `pipeline`.
"""

import math
import re
from collections.abc import Callable
from typing import Any

import torch
from PIL import Image
from torch import Tensor
from torch.nn.functional import interpolate
from transformers import (
    AutoImageProcessor,
    AutoModel,
    CLIPConfig,
    ConvNextConfig,
    PreTrainedConfig,
    PreTrainedModel,
    Siglip2VisionModel,
    SiglipConfig,
    SiglipImageProcessor,
    TimmWrapperConfig,
)

from hf_cflat.errors import InputError
from hf_cflat.models.backbone import count_patches_per_side
from hf_cflat.models.networks import load_network, load_weights, validate_complete
from hf_cflat.models.preprocessing import Preprocessing, PreprocessingConfig, adjust_processor, load_preprocessing
from hf_cflat.vit import is_close

Converted = tuple[PreTrainedModel, Preprocessing]

_DINOV3_VIT_TO_TIMM = {
    r"^embeddings\.patch_embeddings": "patch_embed.proj",
    r"^embeddings\.cls_token": "cls_token",
    r"^embeddings\.register_tokens": "reg_token",
    r"^model\.layer": "blocks",
    r"attention\.o_proj": "attn.proj",
    r"attention\.": "attn.",
    r"layer_scale(\d)\.lambda1": r"gamma_\1",
    r"gate_proj": "fc1_g",
    r"down_proj": "fc2",
}
_DINOV3_CONVNEXT_TO_CONVNEXT = {
    r"^model\.stages\.0\.downsample_layers\.0": "embeddings.patch_embeddings",
    r"^model\.stages\.0\.downsample_layers\.1": "embeddings.layernorm",
    r"^model\.": "encoder.",
    r"downsample_layers": "downsampling_layer",
    r"depthwise_conv": "dwconv",
    r"pointwise_conv": "pwconv",
    r"layer_norm": "layernorm",
    r"gamma$": "layer_scale_parameter",
}


def _convert_dinov3_vit(source: str, config: PreTrainedConfig, settings: PreprocessingConfig) -> Converted:
    """transformers has no DINOv3 classifier, and timm has the same network with one."""
    encoder = _load_encoder(AutoModel, source, config)
    original = load_preprocessing(source, config, PreprocessingConfig())
    crop_mode, crop_fraction = original.geometry
    target_config = TimmWrapperConfig(
        architecture="vit_small_patch16_dinov3_qkvb",
        model_args={
            "patch_size": config.patch_size,
            "embed_dim": config.hidden_size,
            "depth": config.num_hidden_layers,
            "num_heads": config.num_attention_heads,
            "mlp_ratio": config.intermediate_size / config.hidden_size,
            "swiglu_mlp": config.use_gated_mlp,
            "swiglu_align_to": 1,  # Selects separate gate and up projections.
            "qkv_bias": config.query_bias,
            "qkv_fused": False,
            "num_reg_tokens": config.num_register_tokens,
            "rope_temperature": config.rope_theta,
            "drop_path_rate": config.drop_path_rate,
            "global_pool": "token",
        },
    )
    target_config.pretrained_cfg = {
        "input_size": [3, original.size, original.size],
        "interpolation": Image.Resampling(original.processor.to_dict()["resample"]).name.lower(),
        "crop_mode": crop_mode,
        "crop_pct": crop_fraction,
        "mean": original.mean,
        "std": original.std,
    }
    renamings = _DINOV3_VIT_TO_TIMM | {"up_proj": "fc1_x" if config.use_gated_mlp else "fc1"}
    network: Any = _build_network(source, target_config, _rename_weights(encoder, renamings, "timm_model"))
    _validate_equal_features(
        source,
        encoder,
        lambda pixel_values: network.timm_model.forward_features(pixel_values)[:, 0],
        2 * config.patch_size,
    )
    return network, load_preprocessing(source, network.config, settings)


def _convert_dinov3_convnext(source: str, config: PreTrainedConfig, settings: PreprocessingConfig) -> Converted:
    encoder = _load_encoder(AutoModel, source, config)
    shared_names = ("hidden_sizes", "depths", "hidden_act", "layer_norm_eps", "drop_path_rate", "image_size")
    target_config = ConvNextConfig(
        num_stages=len(config.depths), **{name: getattr(config, name) for name in shared_names}
    )
    network = _build_network(source, target_config, _rename_weights(encoder, _DINOV3_CONVNEXT_TO_CONVNEXT, "convnext"))
    _validate_equal_features(source, encoder, lambda pixel_values: network.base_model(pixel_values).pooler_output, 64)
    return network, load_preprocessing(source, config, settings)


def _convert_siglip2_naflex(source: str, config: PreTrainedConfig, settings: PreprocessingConfig) -> Converted:
    """NaFlex reads patch sequences of varying shape. On square images of one size it equals a SigLIP."""
    vision_config = getattr(config, "vision_config", config)
    weights = _rename_weights(_load_encoder(Siglip2VisionModel, source, vision_config), {}, "vision_model")
    patch_size, original_side = vision_config.patch_size, math.isqrt(vision_config.num_patches)
    size = settings.image_size or original_side * patch_size
    side = count_patches_per_side(size, patch_size)

    name = "vision_model.embeddings.patch_embedding.weight"
    weights[name] = weights[name].unflatten(1, (patch_size, patch_size, 3)).permute(0, 3, 1, 2).contiguous()
    name = "vision_model.embeddings.position_embedding.weight"
    grid = weights[name].T.unflatten(1, (original_side, original_side))[None]
    weights[name] = interpolate(grid, (side, side), mode="bilinear", antialias=True)[0].flatten(1).T.contiguous()

    entries = {key: value for key, value in vision_config.to_dict().items() if key not in ("model_type", "num_patches")}
    network = _build_network(source, SiglipConfig(vision_config=entries | {"image_size": size}), weights)
    original = AutoImageProcessor.from_pretrained(source, trust_remote_code=False)
    processor = SiglipImageProcessor(
        size={"height": size, "width": size},
        **{name: getattr(original, name) for name in ("resample", "image_mean", "image_std")},
    )
    return network, adjust_processor(processor, settings)


def _convert_vision_tower(source: str, config: PreTrainedConfig, settings: PreprocessingConfig) -> Converted:
    """CLIP's and SigLIP's classifiers take the config of the image and text model."""
    weights = _rename_weights(_load_encoder(AutoModel, source, config), {}, "vision_model")
    config_class = CLIPConfig if config.model_type == "clip_vision_model" else SiglipConfig
    network = _build_network(source, config_class(vision_config=config.to_dict()), weights)
    return network, load_preprocessing(source, config, settings)


CONVERTERS: dict[str, Callable[[str, PreTrainedConfig, PreprocessingConfig], Converted]] = {
    "clip_vision_model": _convert_vision_tower,
    "dinov3_convnext": _convert_dinov3_convnext,
    "dinov3_vit": _convert_dinov3_vit,
    "siglip2": _convert_siglip2_naflex,
    "siglip2_vision_model": _convert_siglip2_naflex,
    "siglip_vision_model": _convert_vision_tower,
}
"""By model type. Each takes the checkpoint's source and config and the settings, and returns network and transform."""


def _load_encoder(model_class: type, source: str, config: PreTrainedConfig) -> PreTrainedModel:
    encoder, missing_names = load_weights(model_class, source, config)
    validate_complete(source, missing_names)
    return encoder


def _rename_weights(encoder: PreTrainedModel, renamings: dict[str, str], prefix: str) -> dict[str, Tensor]:
    weights = {}
    for name, weight in encoder.state_dict().items():
        for pattern, replacement in renamings.items():
            name = re.sub(pattern, replacement, name)
        weights[f"{prefix}.{name}"] = weight
    return weights


def _build_network(source: str, config: PreTrainedConfig, weights: dict[str, Tensor]) -> PreTrainedModel:
    network = load_network(None, config, weights)
    network.name_or_path = source
    return network


@torch.no_grad()
def _validate_equal_features(
    source: str, encoder: PreTrainedModel, compute_features: Callable[[Tensor], Tensor], image_size: int
) -> None:
    pixel_values = torch.randn(1, 3, image_size, image_size, generator=torch.Generator().manual_seed(0))
    if not is_close(compute_features(pixel_values), encoder(pixel_values).pooler_output):
        raise InputError(
            f"{source} has a {encoder.config.model_type} config that no classifier reproduces. "
            "Use a published DINOv3 checkpoint, such as timm/vit_small_patch16_dinov3.lvd1689m."
        )
