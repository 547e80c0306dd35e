"""A view is a decoded image, resized to a uint8 square. Training, feature extraction and evaluation all read views."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from hf_cflat.data.images import ImageEntry, LabeledImages

Size = tuple[int, int]


class Views(NamedTuple):
    """A batch of views.

    Args:
        pixels: uint8 RGB values of shape (batch, 3, side, side).
        original_sizes: The width and the height of each decoded image.
    """

    pixels: Tensor
    original_sizes: list[Size]


@dataclass(frozen=True)
class ViewTransform:
    """Turns images into views. It is picklable, and equal transforms share cached views.

    Args:
        side: The side of a view in pixels.
        resize: Maps RGB images to the `pixels` of `Views`. By default, each complete image is resized to the square.
    """

    side: int
    resize: Callable[[list[Image.Image]], Tensor] | None = None

    def decode(self, entries: Sequence[ImageEntry], labels: Sequence[int]) -> Views:
        """Return the views of image files.

        Args:
            entries: The bytes or the path of each file.
            labels: The class index of each image, to describe one that has no path.

        Raises:
            InputError: An image cannot be read.
        """
        min_side = None if self.resize else self.side  # A model's own transform must see the original resolution.
        parts = LabeledImages.from_entries(entries, labels).preprocess(range(len(entries)), self._apply, min_side)
        pixels = torch.cat([part.pixels for part in parts])
        return Views(pixels, [size for part in parts for size in part.original_sizes])

    def _apply(self, images: list[Image.Image]) -> Views:
        return Views((self.resize or self._resize_to_square)(images), [image.size for image in images])

    def _resize_to_square(self, images: list[Image.Image]) -> Tensor:
        squares = [image.resize((self.side, self.side), Image.Resampling.BICUBIC) for image in images]
        return torch.from_numpy(np.array(squares)).permute(0, 3, 1, 2).contiguous()
