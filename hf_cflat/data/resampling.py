"""Cropping, resizing and mirroring a batch of images with two matrix products, on any device."""

import torch
from torch import Tensor
from torch.nn.functional import normalize


def resample_boxes(pixels: Tensor, boxes: Tensor, size: int) -> Tensor:
    """Resize one box of each image to a square, with Pillow's antialiased bilinear filter.

    Args:
        pixels: Square images of shape (batch, channels, side, side).
        boxes: (left, top, right, bottom) in pixels, one row per image. If left exceeds right, the result is mirrored.
            Pixels outside the image are black.
        size: The side of the result.

    Returns:
        fp32 values of shape (batch, channels, size, size).
    """
    start, stop = boxes[:, :2, None, None], boxes[:, 2:, None, None]
    step = (stop - start) / size
    output_centers = start + step * (torch.arange(size, device=pixels.device)[:, None] + 0.5)
    input_centers = torch.arange(pixels.shape[-1], device=pixels.device) + 0.5
    overlaps_box = (input_centers - (start + stop) / 2).abs() < (stop - start).abs() / 2 + 0.5
    weights = (step.abs().clamp(min=1) - (output_centers - input_centers).abs_()).clamp_(min=0).mul_(overlaps_box)
    horizontal, vertical = normalize(weights, p=1, dim=3).unbind(1)
    with torch.autocast(pixels.device.type, enabled=False):
        resized_rows = pixels.flatten(1, 2).float() @ horizontal.mT
        return vertical[:, None] @ resized_rows.unflatten(1, pixels.shape[1:3])
