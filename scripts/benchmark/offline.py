"""Checkpoints with random weights and generated JPEG files, for a machine without a network."""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import torch
import transformers
from PIL import Image

from hf_cflat.models.transformers_logging import suppress_transformers_logging

TIMM_VIT = "timm/vit_{}_patch16_224.augreg_in21k_ft_in1k"
DINOV2_SMALL = "facebook/dinov2-small"
RESNET_50 = "microsoft/resnet-50"

IMAGE_SIZE = (256, 256)
_PATTERN_SHAPE = (8, 8, 3)
_TIMM_DATA_CONFIG = {
    "input_size": [3, 224, 224],
    "interpolation": "bicubic",
    "crop_pct": 0.9,
    "mean": [0.5] * 3,
    "std": [0.5] * 3,
}


def save_random_checkpoint(model_id: str, root: Path) -> str:
    """Save a checkpoint with a Hub model's architecture and random weights, unless it exists, and return its path.

    Args:
        model_id: A `TIMM_VIT`, `DINOV2_SMALL` or `RESNET_50`. A `scratch:` name is returned unchanged.
        root: The parent directory of the checkpoints.
    """
    if model_id.startswith("scratch:"):
        return model_id
    directory = root / model_id
    if not directory.exists():
        config, processor = create_architecture(model_id)
        torch.manual_seed(0)
        with suppress_transformers_logging():
            transformers.AutoModelForImageClassification.from_config(config).save_pretrained(directory)
        if processor:
            processor.save_pretrained(directory)
    return str(directory)


def write_random_dataset(directory: Path, class_count: int, train_count: int, test_count: int) -> None:
    """Write a train and a test split of class directories. Each image is its class's color pattern plus noise.

    Args:
        directory: The dataset's directory.
        class_count: The number of classes.
        train_count: The training images of each class.
        test_count: The test images of each class.
    """

    def write_class(label: int) -> None:
        generator = np.random.default_rng(label)
        pattern = generator.integers(0, 128, _PATTERN_SHAPE, np.uint8)
        for split, image_count in (("train", train_count), ("test", test_count)):
            class_directory = directory / split / f"class-{label}"
            class_directory.mkdir(parents=True)
            for index in range(image_count):
                image = Image.fromarray(pattern + generator.integers(0, 128, _PATTERN_SHAPE, np.uint8))
                image.resize(IMAGE_SIZE, Image.Resampling.BILINEAR).save(class_directory / f"{index}.jpg", quality=90)

    with ThreadPoolExecutor() as executor:
        list(executor.map(write_class, range(class_count)))


def create_architecture(model_id: str) -> tuple[transformers.PreTrainedConfig, transformers.BaseImageProcessor | None]:
    """Return a Hub model's config and its image processor. A timm config includes its transform, and has none.

    Args:
        model_id: A `TIMM_VIT`, `DINOV2_SMALL` or `RESNET_50`.
    """
    if model_id == DINOV2_SMALL:
        return (
            transformers.Dinov2Config(hidden_size=384, num_attention_heads=6, image_size=518, patch_size=14),
            transformers.BitImageProcessor(size={"shortest_edge": 256}, crop_size={"height": 224, "width": 224}),
        )
    if model_id == RESNET_50:
        return (
            transformers.ResNetConfig(),
            transformers.ConvNextImageProcessor(size={"shortest_edge": 224}, crop_pct=0.875),
        )
    architecture = model_id.removeprefix("timm/").partition(".")[0]
    timm_config = {"architecture": architecture, "num_classes": 2, "pretrained_cfg": dict(_TIMM_DATA_CONFIG)}
    return transformers.TimmWrapperConfig.from_dict(timm_config), None
