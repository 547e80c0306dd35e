"""A tiny random checkpoint of every image classifier architecture, with the image processor of its published ones."""

import torch
import transformers as hf

SQUARE = {"height": 32, "width": 32}
LAYERS = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 32}
ENCODER = LAYERS | {"image_size": 32, "patch_size": 8}
TEXT = LAYERS | {"vocab_size": 8, "bos_token_id": 0, "eos_token_id": 1, "pad_token_id": 1}
TOWERS = {"vision_config": ENCODER, "text_config": TEXT}
NAFLEX = LAYERS | {"patch_size": 8, "num_patches": 16}
STAGES = {"hidden_sizes": [8, 16], "depths": [1, 1]}
SWIN = {"image_size": 32, "embed_dim": 8, "depths": [1, 1], "num_heads": [1, 2], "window_size": 2}
PYRAMID = STAGES | {"num_encoder_blocks": 2, "patch_sizes": [4, 2], "strides": [4, 2]}
PYRAMID_ATTENTION = PYRAMID | {"num_attention_heads": [1, 2], "mlp_ratios": [1, 1]}
BEIT_PRETRAINING = ENCODER | {"use_mask_token": True, "use_shared_relative_position_bias": True}
LEVIT = {
    "image_size": 64,
    "hidden_sizes": [8] * 3,
    "num_attention_heads": [1] * 3,
    "depths": [1] * 3,
    "key_dim": [4] * 3,
}
PERCEIVER = {
    "image_size": 32,
    "num_latents": 4,
    "d_latents": 16,
    "num_self_attends_per_block": 1,
    "num_self_attention_heads": 1,
    "num_cross_attention_heads": 1,
    "qk_channels": 8,
    "v_channels": 16,
}
DINOV3 = ENCODER | {"num_register_tokens": 2}

SQUASH = ("ViTImageProcessor", {"size": SQUARE})
CROP = ("BitImageProcessor", {"size": {"shortest_edge": 36}, "crop_size": SQUARE})
BEIT = ("BeitImageProcessor", {"size": SQUARE, "do_center_crop": False})
CLIP = ("CLIPImageProcessor", {"size": {"shortest_edge": 32}, "crop_size": SQUARE})
CONVNEXT = ("ConvNextImageProcessor", {"size": {"shortest_edge": 32}})
DEIT = ("DeiTImageProcessor", {"size": {"height": 36, "width": 36}, "crop_size": SQUARE})
DINOV3_PROCESSOR = ("DINOv3ViTImageProcessor", {"size": SQUARE})
LEVIT_PROCESSOR = ("LevitImageProcessor", {"size": {"shortest_edge": 64}, "crop_size": {"height": 64, "width": 64}})
MOBILEVIT = ("MobileViTImageProcessor", CROP[1])
NAFLEX_PROCESSOR = ("Siglip2ImageProcessor", {"patch_size": 8, "max_num_patches": 16})
PERCEIVER_PROCESSOR = ("PerceiverImageProcessor", {"size": SQUARE, "crop_size": {"height": 36, "width": 36}})
SIGLIP = ("SiglipImageProcessor", {"size": SQUARE})


def make_timm_entry(architecture, **model_args):
    data_config = {"input_size": [3, 32, 32], "mean": [0.5] * 3, "std": [0.25] * 3, "crop_pct": 0.9}
    entries = {"architecture": architecture, "model_args": model_args, "pretrained_cfg": data_config}
    return "TimmWrapperForImageClassification", entries, None


TIMM_VIT = {"img_size": 32, "patch_size": 8, "embed_dim": 16, "depth": 1, "num_heads": 2}

CHECKPOINTS = {
    # name: (model class, config entries, (processor class, processor entries))
    "beit": ("BeitForImageClassification", ENCODER | {"use_relative_position_bias": True}, BEIT),
    "beit/self-supervised": ("BeitForMaskedImageModeling", BEIT_PRETRAINING, BEIT),
    "bit": ("BitForImageClassification", STAGES | {"embedding_size": 8, "num_groups": 2}, CROP),
    "clip": ("CLIPModel", TOWERS, CLIP),
    "clip_vision_model": ("CLIPVisionModel", ENCODER, CLIP),
    "convnext": ("ConvNextForImageClassification", STAGES | {"num_stages": 2}, CONVNEXT),
    "convnextv2": ("ConvNextV2ForImageClassification", STAGES | {"num_stages": 2}, CONVNEXT),
    "cvt": ("CvtForImageClassification", {"embed_dim": [8] * 3, "num_heads": [1] * 3, "depth": [1, 2, 3]}, CONVNEXT),
    "data2vec-vision": ("Data2VecVisionForImageClassification", ENCODER, BEIT),
    "deit": ("DeiTForImageClassification", ENCODER, DEIT),
    "deit/distilled": ("DeiTForImageClassificationWithTeacher", ENCODER, DEIT),
    "dinov2": ("Dinov2ForImageClassification", ENCODER, CROP),
    "dinov2/giant": ("Dinov2Model", ENCODER | {"use_swiglu_ffn": True}, CROP),
    "dinov2_with_registers": ("Dinov2WithRegistersModel", ENCODER, CROP),
    "dinov3_convnext": ("DINOv3ConvNextModel", STAGES, DINOV3_PROCESSOR),
    "dinov3_vit": ("DINOv3ViTModel", DINOV3, DINOV3_PROCESSOR),
    "dinov3_vit/plus": ("DINOv3ViTModel", DINOV3 | {"use_gated_mlp": True, "hidden_act": "silu"}, DINOV3_PROCESSOR),
    "donut-swin": ("DonutSwinForImageClassification", SWIN, ("DonutImageProcessor", {"size": SQUARE})),
    "efficientnet": (
        "EfficientNetForImageClassification",
        {"width_coefficient": 0.05, "depth_coefficient": 0.1, "hidden_dim": 64},
        ("EfficientNetImageProcessor", {"size": SQUARE}),
    ),
    "focalnet": ("FocalNetForImageClassification", STAGES | {"image_size": 32, "embed_dim": 8}, CROP),
    "hgnet_v2": (
        "HGNetV2ForImageClassification",
        {
            "stem_channels": [3, 8, 8],
            "stage_numb_of_layers": [1] * 4,
            "stage_num_blocks": [1] * 4,
            **{name: [8] * 4 for name in ("hidden_sizes", "stage_in_channels", "stage_mid_channels")},
            "stage_out_channels": [8] * 4,
        },
        ("RTDetrImageProcessor", {"size": SQUARE}),
    ),
    "hiera": (
        "HieraForImageClassification",
        {"image_size": [32, 32], "embed_dim": 8, "depths": [1] * 4, "num_heads": [1] * 4},
        CROP,
    ),
    "ijepa": ("IJepaModel", ENCODER, SQUASH),
    "levit": ("LevitForImageClassification", LEVIT, LEVIT_PROCESSOR),
    "levit/distilled": ("LevitForImageClassificationWithTeacher", LEVIT, LEVIT_PROCESSOR),
    "metaclip_2": ("MetaClip2Model", TOWERS, CLIP),
    "mobilenet_v1": (
        "MobileNetV1ForImageClassification",
        {"depth_multiplier": 0.02},
        ("MobileNetV1ImageProcessor", CROP[1]),
    ),
    "mobilenet_v2": (
        "MobileNetV2ForImageClassification",
        {"depth_multiplier": 0.02, "expand_ratio": 1.0, "finegrained_output": False},
        ("MobileNetV2ImageProcessor", CROP[1]),
    ),
    "mobilevit": (
        "MobileViTForImageClassification",
        {"hidden_sizes": [8] * 3, "neck_hidden_sizes": [8] * 7, "num_attention_heads": 1},
        MOBILEVIT,
    ),
    "mobilevitv2": (
        "MobileViTV2ForImageClassification",
        {"width_multiplier": 0.1, "n_attn_blocks": [1] * 3},
        ("MobileViTImageProcessor", LEVIT_PROCESSOR[1]),
    ),
    "perceiver": ("PerceiverForImageClassificationLearned", PERCEIVER | {"d_model": 512}, PERCEIVER_PROCESSOR),
    "perceiver/fourier": ("PerceiverForImageClassificationFourier", PERCEIVER | {"d_model": 261}, PERCEIVER_PROCESSOR),
    "perceiver/convolutional": (
        "PerceiverForImageClassificationConvProcessing",
        PERCEIVER | {"d_model": 322},
        PERCEIVER_PROCESSOR,
    ),
    "poolformer": (
        "PoolFormerForImageClassification",
        PYRAMID,
        ("PoolFormerImageProcessor", {"size": {"shortest_edge": 32}, "crop_size": SQUARE}),
    ),
    "pvt": (
        "PvtForImageClassification",
        PYRAMID_ATTENTION | {"image_size": 32, "sequence_reduction_ratios": [2, 1]},
        ("PvtImageProcessor", {"size": SQUARE}),
    ),
    "pvt_v2": ("PvtV2ForImageClassification", PYRAMID_ATTENTION | {"sr_ratios": [2, 1]}, SQUASH),
    "regnet": ("RegNetForImageClassification", STAGES | {"embedding_size": 8, "groups_width": 8}, CONVNEXT),
    "resnet": ("ResNetForImageClassification", STAGES | {"embedding_size": 8}, CONVNEXT),
    "segformer": (
        "SegformerForImageClassification",
        PYRAMID_ATTENTION | {"sr_ratios": [2, 1]},
        ("SegformerImageProcessor", {"size": SQUARE}),
    ),
    "siglip": ("SiglipModel", TOWERS, SIGLIP),
    "siglip_vision_model": ("SiglipVisionModel", ENCODER, SIGLIP),
    "siglip2": ("Siglip2Model", {"vision_config": NAFLEX, "text_config": TEXT}, NAFLEX_PROCESSOR),
    "siglip2_vision_model": ("Siglip2VisionModel", NAFLEX, NAFLEX_PROCESSOR),
    "swiftformer": ("SwiftFormerForImageClassification", {"depths": [1] * 4, "embed_dims": [8] * 4}, SQUASH),
    "swin": ("SwinForImageClassification", SWIN, SQUASH),
    "swinv2": ("Swinv2ForImageClassification", SWIN, SQUASH),
    "textnet": (
        "TextNetForImageClassification",
        {
            "stem_out_channels": 8,
            "hidden_sizes": [8] * 5,
            "conv_layer_kernel_sizes": [[[3, 3]]] * 4,
            "conv_layer_strides": [[2], [1], [1], [1]],
        },
        ("TextNetImageProcessor", {"size": {"shortest_edge": 32}}),
    ),
    "timm_wrapper": make_timm_entry("vit_tiny_patch16_224", **TIMM_VIT),
    "timm_wrapper/beit": make_timm_entry("beit_base_patch16_224", **TIMM_VIT),
    "timm_wrapper/deit-distilled": make_timm_entry("deit_tiny_distilled_patch16_224", **TIMM_VIT),
    "timm_wrapper/dinov3": make_timm_entry("vit_small_patch16_dinov3_qkvb", **TIMM_VIT),
    "timm_wrapper/eva02": make_timm_entry("eva02_tiny_patch14_224", **TIMM_VIT),
    "timm_wrapper/swinv2": make_timm_entry(
        "swinv2_tiny_window8_256", img_size=32, embed_dim=8, depths=[1, 1], num_heads=[1, 2], window_size=4
    ),
    "vit": ("ViTForImageClassification", ENCODER, SQUASH),
    "vit_msn": ("ViTMSNModel", ENCODER, SQUASH),
}


def save_checkpoint(name, directory, **config_changes):
    """Save the named checkpoint, and return its model. No weight keeps its initial value, so a lost one shows."""
    class_name, entries, processor = CHECKPOINTS[name]
    model_class = getattr(hf, class_name)
    torch.manual_seed(0)
    model = model_class(model_class.config_class(**entries | config_changes)).eval()
    for weight in model.parameters():
        weight.data += 0.2 * torch.randn_like(weight)
    model.save_pretrained(directory)
    if processor:
        getattr(hf, processor[0])(**processor[1]).save_pretrained(directory)
    return model
