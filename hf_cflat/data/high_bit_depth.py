"""Mapping images with more than 8 bits per channel to 8-bit RGB.

An image is scaled linearly from its mode's nominal scale: 0 to 65535 for 16 bits, and 0 to 255 for 32-bit integers and
floats. If it spans little of that scale, or exceeds it, its own range is normalized instead. Outliers and no-data
values are then clipped, and NaN becomes black. The absolute intensity becomes a uniform tint, so that classes that
differ only in intensity stay separable. A difference of a few percent may be too small to learn.
"""

import io
import math
import re
import sys

import numpy as np
from PIL import Image, ImageFile

MIN_LINEAR_SPAN = 64
"""An image that spans this many 8-bit levels on its mode's nominal scale is scaled linearly."""
BLEND_WIDTH = 32
"""Below `MIN_LINEAR_SPAN`, the mapping changes gradually over this many levels, so similar images stay similar."""
MIN_TINT, MAX_TINT = 24, 48
HUE_PERIOD = 13
"""The intensity ratio at which the tint's hue repeats. It is far from the powers of 2 and of 10."""
SATURATION_PERIOD = 1.3
"""The intensity ratio at which the tint's saturation repeats. It resolves smaller differences than the hue."""

_16_BIT_RAW_MODE = re.compile(r"(RGB[AX]?|LA);16([BLN])")
_OPPOSITE_BYTE_ORDER = {"B": "L", "L": "B", "N": "B" if sys.byteorder == "little" else "L"}


def reduce_bit_depth(image: Image.Image) -> Image.Image | None:
    """Return an 8-bit version of a 16-bit, 32-bit or float image, or None for any other image.

    Args:
        image: A PIL image. Of 16-bit color, Pillow keeps only the high bytes once the image is loaded.

    Returns:
        An image in mode RGB, or RGBA if `image` has transparency.
    """
    alpha = None
    if image.mode in ("I", "F") or image.mode.startswith("I;16"):
        values = np.asarray(image)[..., None]
        # Pillow opens a 16-bit PGM in mode I.
        is_16_bit = image.mode.startswith("I;16") or (image.mode, image.format) == ("I", "PPM")
    elif has_16_bit_color(image):
        values, is_16_bit = _read_16_bit_color(image), True
        if image.mode == "RGBA":
            values, alpha = values[..., :-1], (values[..., -1] >> 8).astype(np.uint8)
    else:
        return None
    if image.info.get("transparency") is not None:
        alpha = (values != image.info["transparency"]).any(axis=-1) * np.uint8(255)

    is_valid = np.isfinite(values).all(axis=-1)
    if alpha is not None and alpha.any():
        is_valid &= alpha > 0
    pixels = _map_to_8_bits(values.astype(np.float64), is_valid, 256 if is_16_bit else 1)
    return Image.fromarray(pixels if alpha is None else np.dstack([pixels, alpha]))


def has_16_bit_color(image: Image.Image) -> bool:
    """Return whether `image` is a PNG or TIFF file that has several 16-bit channels and is not loaded yet.

    Args:
        image: A PIL image.
    """
    return _16_BIT_RAW_MODE.fullmatch(_get_raw_mode(image)) is not None


def reopen_image(image: Image.Image) -> ImageFile.ImageFile:
    """Open the current frame of an image's file again, so that decoding it leaves `image` unloaded.

    Args:
        image: A PIL image whose file is open.
    """
    file = getattr(image, "fp", None)
    if file is None:
        raise ValueError("its file is closed")
    file.seek(0)
    copy = Image.open(io.BytesIO(file.read()))
    copy.seek(image.tell())
    return copy


def _map_to_8_bits(values: np.ndarray, is_valid: np.ndarray, units_per_level: int) -> np.ndarray:
    """Scale linearly where that preserves the contrast, and normalize otherwise. NaN becomes black."""
    shape = (*is_valid.shape, 3)
    if not is_valid.any():
        return np.zeros(shape, dtype=np.uint8)
    samples = values[is_valid].ravel()
    low, high = (bound / units_per_level for bound in _find_window(samples))
    # The number of levels by which the image has too little contrast, or exceeds the nominal scale.
    shortfall = max(MIN_LINEAR_SPAN - (high - low), -low, high - 256)
    weight = min(max(shortfall / BLEND_WIDTH, 0), 1)
    levels = np.clip(values / units_per_level, 0, 255)
    if weight:
        levels = (1 - weight) * levels + weight * _normalize_contrast(values, samples)
    return np.broadcast_to(np.nan_to_num(levels).clip(0, 255).astype(np.uint8), shape)


def _normalize_contrast(values: np.ndarray, samples: np.ndarray) -> np.ndarray:
    """Stretch the image's own range over the brightness, and encode its absolute intensity in a uniform tint."""
    # The extreme values may mark missing data, as -9999 and 65535 often do, over any part of the image.
    inner = samples[(samples > samples.min()) & (samples < samples.max())]
    low, high = _find_window(inner if inner.size and inner.min() < inner.max() else samples)
    if low == high:
        low, high = low - 1e-6 * (abs(low) or 1), high + 1e-6 * (abs(high) or 1)
    brightness = np.clip((values - low) / (high - low), 0, 1)
    return MAX_TINT + (255 - 2 * MAX_TINT) * brightness + _compute_tint(samples.clip(low, high))


def _find_window(samples: np.ndarray) -> tuple[float, float]:
    """Return the range of `samples` without far outliers, such as hot pixels."""
    low, high = np.percentile(samples, [1, 99])
    # Sparse content on a constant background is not an outlier.
    margin = (high - low) or math.inf
    return max(samples.min(), low - margin), min(samples.max(), high + margin)


def _compute_tint(samples: np.ndarray) -> np.ndarray:
    """Return RGB offsets whose hue rotates with the logarithm of the intensity, and by 180 degrees with its sign."""
    magnitude = math.sqrt(np.square(samples).mean())
    if not magnitude:
        return np.zeros(3)
    hue = math.log(magnitude, HUE_PERIOD) + samples.mean() / magnitude / 4
    saturation = abs(2 * (math.log(magnitude, SATURATION_PERIOD) % 1) - 1)
    amplitude = MIN_TINT + (MAX_TINT - MIN_TINT) * saturation
    return amplitude * np.cos(2 * math.pi * (hue + np.arange(3) / 3))


def _get_raw_mode(image: Image.Image) -> str:
    """Return the pixel layout in the file of a PNG or TIFF image that is not loaded yet, or an empty string."""
    if image.format not in ("PNG", "TIFF") or not getattr(image, "tile", None):
        return ""
    arguments = image.tile[0].args  # type: ignore[attr-defined]
    return arguments if isinstance(arguments, str) else arguments[0]


def _read_16_bit_color(image: Image.Image) -> np.ndarray:
    """Pillow has no 16-bit color mode, so decode the high and the low bytes in separate passes."""

    def decode_with(raw_mode: str) -> np.ndarray:
        copy = reopen_image(image)
        copy.tile = [
            tile._replace(args=(raw_mode, *tile.args[1:]) if isinstance(tile.args, tuple) else raw_mode)
            for tile in copy.tile
        ]
        return np.asarray(copy).astype(np.uint16)

    raw_mode = _get_raw_mode(image)
    if raw_mode == "LA;16B":  # Its four bytes per pixel fit in one pass.
        pixel_bytes = decode_with("RGBA")
        return pixel_bytes[..., 0::2] << 8 | pixel_bytes[..., 1::2]
    return decode_with(raw_mode) << 8 | decode_with(raw_mode[:-1] + _OPPOSITE_BYTE_ORDER[raw_mode[-1]])
