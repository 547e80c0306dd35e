"""The conversion of any image to upright 8-bit RGB. Training, evaluation and prediction all use it.

ICC profiles are ignored, and so is an alpha channel that is zero everywhere. Only an image's first frame is used.
"""

import struct
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import numpy as np
from PIL import ExifTags, Image, UnidentifiedImageError

from hf_cflat.data.high_bit_depth import has_16_bit_color, reduce_bit_depth, reopen_image

BACKGROUND_LEVELS = (255, 0, 128)
"""The gray levels that can replace transparency, in order of preference."""
MIN_CONTRAST = 48
"""A pixel counts as hidden if no channel differs from the background by this many levels."""
MAX_HIDDEN_FRACTION = 0.05

_TRANSPOSITIONS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


class ImageDecodeError(ValueError):
    """An image cannot be decoded. The message is the cause, and the caller adds the image's name."""


@contextmanager
def wrap_decode_errors() -> Iterator[None]:
    """Convert any failure of a decoder to `ImageDecodeError`. On corrupt input, decoders raise many types."""
    try:
        yield
    except (MemoryError, ImageDecodeError):
        raise
    except Image.DecompressionBombError as error:
        raise ImageDecodeError(f"larger than the limit of {2 * (Image.MAX_IMAGE_PIXELS or 0):,} pixels") from error
    except UnidentifiedImageError as error:
        raise ImageDecodeError("not an image in a format that Pillow reads") from error
    except Exception as error:
        cause = getattr(error, "strerror", None) or str(error).strip().partition("\n")[0]
        raise ImageDecodeError(cause or type(error).__name__) from error


def convert_to_rgb(image: Image.Image) -> Image.Image:
    """Return `image` as upright 8-bit RGB. Converting the result again does not change it.

    Args:
        image: A PIL image in any mode. It is not modified, and is returned itself if it needs no conversion.

    Raises:
        ImageDecodeError: If the image's pixels cannot be decoded.
    """
    with wrap_decode_errors():
        if has_16_bit_color(image):  # Reading its EXIF would load it, which discards the low bytes.
            image = reopen_image(image)
        converted = reduce_bit_depth(image)
        if converted is None:
            converted = image
            image.load()
        if converted.has_transparency_data:
            converted = _composite_on_background(converted)
        elif converted.mode != "RGB":
            converted = converted.convert("RGB")
    transposition = _read_transposition(image)
    if transposition is not None:
        converted = converted.transpose(transposition)
    if converted is not image:
        converted.info = {}
    return converted


def _read_transposition(image: Image.Image) -> Image.Transpose | None:
    """`ImageOps.exif_transpose` also rewrites the EXIF block, which fails if any other tag is malformed."""
    if image.format in ("TIFF", "HEIF"):  # The decoder has applied the orientation.
        return None
    with suppress(SyntaxError, ValueError, TypeError, OSError, struct.error):
        orientation = image.getexif().get(ExifTags.Base.Orientation)
        return _TRANSPOSITIONS.get(orientation or _find_orientation_entry(image.info.get("exif") or b""))
    return None


def _find_orientation_entry(exif: bytes) -> int:
    """Search the first directory of an EXIF block. Pillow abandons a truncated one, or one with an invalid offset."""
    exif = exif.removeprefix(b"Exif\0\0")
    if exif[:2] not in (b"II", b"MM"):
        return 1
    byte_order = "<" if exif[:2] == b"II" else ">"
    (offset,) = struct.unpack_from(f"{byte_order}I", exif, 4)
    (entry_count,) = struct.unpack_from(f"{byte_order}H", exif, offset)
    for index in range(entry_count):
        tag, _, _, value = struct.unpack_from(f"{byte_order}HHIH", exif, offset + 2 + 12 * index)
        if tag == ExifTags.Base.Orientation:
            return value
    return 1


def _composite_on_background(image: Image.Image) -> Image.Image:
    # Pillow cannot convert premultiplied gray directly.
    foreground = (image.convert("LA") if image.mode == "La" else image).convert("RGBA")
    alpha = foreground.getchannel("A")
    min_alpha, max_alpha = alpha.getextrema()
    # An alpha channel that is zero everywhere was not meant to be applied.
    if min_alpha == 255 or max_alpha == 0:
        return foreground.convert("RGB")
    composite = Image.new("RGB", image.size, (_choose_background_level(foreground),) * 3)
    composite.paste(foreground, mask=alpha)
    return composite


def _choose_background_level(foreground: Image.Image) -> int:
    """Return the first level that hides almost none of the foreground, or else the one that hides the least."""
    red, green, blue, alpha = map(np.asarray, foreground.split())
    darkest = np.minimum(np.minimum(red, green), blue)
    brightest = np.maximum(np.maximum(red, green), blue)
    tolerated_opacity = MAX_HIDDEN_FRACTION * alpha.sum()
    hidden_opacities = {}
    for level in BACKGROUND_LEVELS:
        is_hidden = (darkest >= max(level - MIN_CONTRAST, 0)) & (brightest <= min(level + MIN_CONTRAST, 255))
        hidden_opacities[level] = alpha[is_hidden].sum()
        if hidden_opacities[level] <= tolerated_opacity:
            return level
    return min(hidden_opacities, key=hidden_opacities.__getitem__)
