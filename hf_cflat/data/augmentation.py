"""Augmentation that depends only on the seed and the draw index, so that resuming is exact.

The host samples each image's parameters from a local generator, and the device applies them to the complete batch.
torchvision's transforms would apply one crop to all of a batch, and sample it from the generator that dropout uses.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from random import Random
from typing import Literal, NamedTuple, get_args

import torch
from torch import Tensor

from hf_cflat.data.images import LabeledImages
from hf_cflat.data.resampling import resample_boxes
from hf_cflat.data.views import Size, Views, ViewTransform
from hf_cflat.validation import FRACTION, check_choice, check_ranges

MIN_ASPECT_RATIO, MAX_ASPECT_RATIO = 3 / 4, 4 / 3
MAX_CROP_ATTEMPTS = 10
CROP_PROBABILITY = 0.5
"""The fraction of `view_crop` draws that are cropped. The others are the complete test view."""
MAX_SHIFT = 4
MAX_BRIGHTNESS_CHANGE = 63 / 255
HEADROOM = 2
"""Large images are kept at this multiple of the model's input size, so that small crops keep their detail."""
SIZE_SAMPLE_COUNT = 16

Augmentation = Literal["view_crop", "resized_crop", "padded_crop"]


@dataclass
class AugmentationConfig:
    """The augmentation of training images. Each field's `help` documents it."""

    augmentation: Augmentation = field(
        default="view_crop",
        metadata={
            "help": "view_crop uses the region that the test transform keeps, and crops it in half of the draws. "
            "resized_crop is RandomResizedCrop of the complete image. "
            "padded_crop shifts by up to 4 pixels and varies the brightness, as for CIFAR from scratch."
        },
    )
    min_crop_area: float = field(
        default=0.6, metadata={"help": "Minimum area fraction of a view_crop or resized_crop. 1 disables cropping."}
    )
    horizontal_flip: bool = field(
        default=False,
        metadata={"help": "Mirror half of the training images. Enable it only if mirroring preserves the class."},
    )

    def __post_init__(self) -> None:
        check_choice("augmentation", self.augmentation, get_args(Augmentation))
        check_ranges(self, min_crop_area=FRACTION)


class _Crop(NamedTuple):
    top: int
    left: int
    height: int
    width: int


@dataclass(frozen=True)
class Augmenter:
    """Augments batches of views.

    Args:
        config: The augmentation settings.
        size: The side of the model's input in pixels.
        seed: Together with the draw index, determines each image's augmentation.
    """

    config: AugmentationConfig
    size: int
    seed: int

    def select_transform(self, images: LabeledImages, test_transform: ViewTransform) -> ViewTransform:
        """Return the transform whose views this augmentation crops.

        Args:
            images: The training images. A sample of them sets the resolution of `resized_crop`'s views.
            test_transform: The model's test transform.
        """
        if self.config.augmentation != "resized_crop":
            return test_transform
        max_side = HEADROOM * self.size
        rows = range(0, len(images), math.ceil(len(images) / SIZE_SAMPLE_COUNT))
        sides = images.preprocess(rows, lambda decoded: max(max(image.size) for image in decoded), max_side)
        return ViewTransform(min(max(sides), max_side))

    def sample_parameters(self, draws: Sequence[int], views: Views) -> Tensor:
        """Return a row for each draw, on the CPU: its box as `resample_boxes` takes it, and its brightness factor.

        Args:
            draws: The index of each draw.
            views: The view of each draw's image.
        """
        side = views.pixels.shape[-1]
        return torch.tensor(
            [
                self._sample_row(Random(draw << 32 | self.seed), side, original_size)
                for draw, original_size in zip(draws, views.original_sizes, strict=True)
            ]
        )

    def apply(self, pixels: Tensor, parameters: Tensor) -> Tensor:
        """Return the augmented images, as fp32 values from 0 to 255.

        Args:
            pixels: The pixels of the views.
            parameters: The result of `sample_parameters`, on the device of `pixels`.
        """
        images = resample_boxes(pixels, parameters[:, :4], self.size)
        return images.mul_(parameters[:, 4, None, None, None]).clamp_(max=255)

    def augment_views(self, draws: Sequence[int], views: Views, copy_to_device: Callable[[Tensor], Tensor]) -> Tensor:
        """Return the result of `apply`, with the parameters of `draws`.

        Args:
            draws: The index of each draw.
            views: The view of each draw's image.
            copy_to_device: Copies the parameters to the device of the views.
        """
        return self.apply(views.pixels, copy_to_device(self.sample_parameters(draws, views)))

    def _sample_row(self, generator: Random, side: int, original_size: Size) -> tuple[float, ...]:
        augmentation, min_area = self.config.augmentation, self.config.min_crop_area
        width, height = original_size if augmentation == "resized_crop" else (side, side)
        crop, brightness = _Crop(0, 0, height, width), 1.0
        if augmentation == "padded_crop":
            left_shift, top_shift = generator.randint(-MAX_SHIFT, MAX_SHIFT), generator.randint(-MAX_SHIFT, MAX_SHIFT)
            crop = _Crop(top_shift, left_shift, height, width)
            brightness = generator.uniform(1 - MAX_BRIGHTNESS_CHANGE, 1 + MAX_BRIGHTNESS_CHANGE)
        elif min_area < 1 and (augmentation == "resized_crop" or generator.random() < CROP_PROBABILITY):
            crop = _sample_resized_crop(width, height, min_area, generator)
        left, right = crop.left * side / width, (crop.left + crop.width) * side / width
        if self.config.horizontal_flip and generator.random() < 0.5:
            left, right = right, left
        return left, crop.top * side / height, right, (crop.top + crop.height) * side / height, brightness


def _sample_resized_crop(image_width: int, image_height: int, min_area: float, generator: Random) -> _Crop:
    """Sample as `RandomResizedCrop` does."""
    for _ in range(MAX_CROP_ATTEMPTS):
        area = generator.uniform(min_area, 1) * (image_width * image_height)
        ratio = math.exp(generator.uniform(math.log(MIN_ASPECT_RATIO), math.log(MAX_ASPECT_RATIO)))
        width, height = round(math.sqrt(area * ratio)), round(math.sqrt(area / ratio))
        if 0 < width <= image_width and 0 < height <= image_height:
            top, left = generator.randint(0, image_height - height), generator.randint(0, image_width - width)
            return _Crop(top, left, height, width)
    width = min(image_width, round(image_height * MAX_ASPECT_RATIO))
    height = min(image_height, round(image_width / MIN_ASPECT_RATIO))
    return _Crop((image_height - height) // 2, (image_width - width) // 2, height, width)
