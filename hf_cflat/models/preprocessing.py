"""The checkpoint's image processor, adjusted by the settings and saved with every task."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cache, cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from transformers import (
    AutoImageProcessor,
    BitImageProcessor,
    MobileViTImageProcessor,
    PreTrainedConfig,
    TimmWrapperImageProcessor,
)
from transformers.image_processing_utils import BaseImageProcessor
from transformers.utils import IMAGE_PROCESSOR_NAME

from hf_cflat.errors import InputError
from hf_cflat.models.networks import is_timm
from hf_cflat.validation import COUNT, FRACTION, check_ranges

_PROBE_SIZE = 256
_WIDE_PROBE_WIDTH = 384
_DISABLED_NORMALIZATION = {"do_normalize": False, "include_top": False, "rescale_offset": False}
"""Processor settings that standardize pixels. The last two are EfficientNet's."""


@dataclass
class PreprocessingConfig:
    """Changes to the checkpoint's test transform."""

    image_size: int | None = field(
        default=None, metadata={"help": "Side of the model's input in pixels. Default: the checkpoint's."}
    )
    test_crop_fraction: float | None = field(
        default=None,
        metadata={
            "help": "Test on this central part of the shorter side, resized bicubically. Default: the checkpoint's."
        },
    )
    normalize_images: bool = field(
        default=True, metadata={"help": "Off: scale pixels to [0, 1], without the checkpoint's mean and std."}
    )

    def __post_init__(self) -> None:
        check_ranges(self, image_size=COUNT, test_crop_fraction=FRACTION)


class Preprocessing:
    """Converts images to pixel values exactly as an unmodified `pipeline` does.

    Processors describe their size, scaling and channel order in many ways, so these are measured on probe images.

    Args:
        processor: An image processor that returns square, three-channel `pixel_values`.

    Attributes:
        size: The side of the output in pixels.
        is_bgr: Whether the processor reverses the channel order.
        mean: Each output channel's mean, for pixels in [0, 1].
        std: Each output channel's standard deviation, for pixels in [0, 1].
    """

    def __init__(self, processor: BaseImageProcessor) -> None:
        self.processor = processor
        probes = self([Image.new("RGB", (64, 64), color) for color in ("black", "white", "red")])
        if probes.ndim != 4 or probes.shape[1] != 3:
            raise InputError(f"{type(processor).__name__} does not return three-channel images. Use another model.")
        height, width = probes.shape[2:]
        self.size: int = min(height, width)
        black, white, red = probes[:, :, height // 2, width // 2]
        self.is_bgr = bool(red[2] > (black[2] + white[2]) / 2)
        self.mean: list[float] = [round(value, 6) + 0.0 for value in (black / (black - white)).tolist()]
        self.std: list[float] = [round(value, 6) for value in (1 / (white - black)).tolist()]
        self._offset = tuple(black.tolist())
        self._slope = tuple(((white - black) / 255).tolist())

    def __call__(self, images: Sequence[Image.Image]) -> Tensor:
        """Apply the test transform.

        Args:
            images: RGB images of any size.

        Returns:
            Pixel values of shape (batch, 3, size, size).
        """
        return self.processor(list(images), return_tensors="pt")["pixel_values"]

    def resize(self, images: Sequence[Image.Image]) -> Tensor:
        """Apply the test transform without its scaling and channel order, which `scale` adds.

        Args:
            images: RGB images of any size.

        Returns:
            uint8 RGB values of shape (batch, 3, size, size).
        """
        pixel_values = self(images).float()
        offset, slope = (_get_channel_tensor(values, pixel_values.device) for values in (self._offset, self._slope))
        pixels = pixel_values.sub_(offset).div_(slope).round_().clamp_(0, 255).byte()
        return pixels.flip(1) if self.is_bgr else pixels

    def scale(self, images: Tensor) -> Tensor:
        """Apply the test transform's scaling and channel order, without resizing.

        Args:
            images: RGB values from 0 to 255 of shape (batch, 3, size, size), on any device.

        Returns:
            fp32 pixel values of the same shape.
        """
        offset, slope = (_get_channel_tensor(values, images.device) for values in (self._offset, self._slope))
        return torch.addcmul(offset, images.flip(1) if self.is_bgr else images, slope)

    def save(self, directory: Path) -> None:
        """Write preprocessor_config.json.

        Args:
            directory: An existing directory.
        """
        # save_pretrained writes nothing for timm, whose settings transformers reads from config.json.
        settings = json.loads(self.processor.to_json_string())
        if "data_config" in settings:  # Builds timm's processor when config.json has the model type hf_cflat.
            settings["pretrained_cfg"] = settings["data_config"]
        (directory / IMAGE_PROCESSOR_NAME).write_text(json.dumps(settings, indent=2, sort_keys=True) + "\n")

    @cached_property
    def geometry(self) -> tuple[str, float]:
        """The resize mode, named as timm's `crop_mode`, and the fraction of the resized image that the crop keeps."""
        if self.size < 4:  # Too few output pixels to measure.
            return "squash", 1.0
        square_fraction, _ = self._measure_visible_fractions(_PROBE_SIZE)
        width_fraction, height_fraction = self._measure_visible_fractions(_WIDE_PROBE_WIDTH)
        crop_fraction = min(self.size / round(self.size / square_fraction), 1.0)
        if width_fraction < 0.8 * square_fraction:
            return "center", crop_fraction
        return ("border" if height_fraction > 1.2 * square_fraction else "squash"), crop_fraction

    def _measure_visible_fractions(self, probe_width: int) -> tuple[float, float]:
        """Return the fractions of a probe's width and height that the output spans, from the slopes of two ramps."""
        probe = np.zeros((_PROBE_SIZE, probe_width, 3), np.uint8)
        probe[..., 0] = probe[..., 2] = np.arange(probe_width) * 256 // probe_width
        probe[..., 1] = np.arange(_PROBE_SIZE)[:, None]
        output = self([Image.fromarray(probe)])[0].numpy()
        indices = np.arange(self.size // 4, self.size - self.size // 4)
        ramps = output[0, self.size // 2, indices] / self._slope[0], output[1, indices, self.size // 2] / self._slope[1]
        width_fraction, height_fraction = (np.polyfit(indices, ramp, 1)[0] * self.size / 256 for ramp in ramps)
        return float(width_fraction), float(height_fraction)


@cache
def _get_channel_tensor(values: tuple[float, ...], device: torch.device) -> Tensor:
    """Cached, since a copy to a GPU synchronizes. Not on the instance, which is pickled for loader workers."""
    return torch.tensor(values, dtype=torch.float32, device=device).view(3, 1, 1)


def load_preprocessing(source: str, model_config: PreTrainedConfig, settings: PreprocessingConfig) -> Preprocessing:
    """Load a checkpoint's test transform.

    Args:
        source: A Hub id or a directory.
        model_config: The network's config. For timm it holds the transform, and `settings` are written into it.
        settings: Changes to the transform.
    """
    if is_timm(model_config):
        return Preprocessing(_adjust_timm_processor(model_config, settings))
    return adjust_processor(AutoImageProcessor.from_pretrained(source, trust_remote_code=False), settings)


def adjust_processor(processor: BaseImageProcessor, settings: PreprocessingConfig) -> Preprocessing:
    """Return the test transform of a transformers image processor, changed by `settings`.

    A processor whose output is not a fixed square, so that it cannot be batched, is replaced by a center crop.

    Args:
        processor: The checkpoint's processor. It is not modified.
        settings: Changes to the transform.
    """
    original = Preprocessing(processor)
    size = settings.image_size or original.size
    is_square = original([Image.new("RGB", (96, 64))]).shape[2:] == (original.size, original.size)
    if settings.test_crop_fraction or not is_square:
        processor_class = MobileViTImageProcessor if original.is_bgr else BitImageProcessor
        processor = processor_class(
            size={"shortest_edge": int(size / (settings.test_crop_fraction or 1))},
            crop_size={"height": size, "width": size},
            resample=Image.Resampling.BICUBIC,
            do_normalize=not original.is_bgr,  # MobileViT reads BGR pixels in [0, 1].
            image_mean=original.mean,
            image_std=original.std,
        )
        entries = processor.to_dict()
    else:
        entries = processor.to_dict()
        for name in ("size", "crop_size"):
            if entries.get(name):
                entries[name] = {side: round(pixels * size / original.size) for side, pixels in entries[name].items()}
    if not settings.normalize_images:
        entries |= {name: value for name, value in _DISABLED_NORMALIZATION.items() if hasattr(processor, name)}
    return Preprocessing(type(processor).from_dict(entries))


def _adjust_timm_processor(model_config: PreTrainedConfig, settings: PreprocessingConfig) -> BaseImageProcessor:
    data_config: dict[str, Any] = model_config.pretrained_cfg
    if settings.image_size:
        data_config["input_size"] = [3, settings.image_size, settings.image_size]
    if settings.test_crop_fraction:
        data_config.update(crop_pct=settings.test_crop_fraction, crop_mode="center", interpolation="bicubic")
    if not settings.normalize_images:
        data_config.update(mean=[0.0] * 3, std=[1.0] * 3)
    _, height, width = data_config.get("input_size", (3, 224, 224))
    if height != width:
        raise InputError(f"The model's input is {width} x {height} px, and only square inputs work. Set image_size.")
    return TimmWrapperImageProcessor(data_config, model_config.architecture)
