"""Decoding, re-encoding and hashing the bytes of one image file."""

import hashlib
import io
import math
from contextlib import suppress

from PIL import Image

from hf_cflat.data.image_conversion import ImageDecodeError, convert_to_rgb, wrap_decode_errors

with suppress(ImportError):  # The optional dependency of the `heic` extra.
    from pillow_heif import register_heif_opener

    register_heif_opener()

JPEG_QUALITY = 95
MAX_LOSSLESS_PIXELS = 256 * 256
MAX_AREA_RATIO = 16
"""A downscaled image has at most this many times the area of a square of its `max_side`."""

_MAX_JPEG_SIDE = 65_500
_JPEG_FORMATS = ("JPEG", "MPO")
_HEIF_SIGNATURES = {b"ftyp" + brand for brand in (b"heic", b"heix", b"heim", b"heis", b"hevc", b"mif1", b"msf1")}


def open_image(encoded: bytes, min_side: int | None = None) -> Image.Image:
    """Decode an image file to upright 8-bit RGB.

    Args:
        encoded: The file's bytes.
        min_side: If set, a larger JPEG may be decoded at a reduced scale, down to this length of its shorter side.

    Raises:
        ImageDecodeError: If the bytes are not a valid image.
    """
    return _decode_image(_read_header(encoded), min_side)


def reencode_image(encoded: bytes, max_side: int) -> bytes:
    """Return a new file that holds the converted pixels and no metadata, for storing a training image.

    Args:
        encoded: The file's bytes.
        max_side: The maximum length of the shorter side, in pixels.

    Returns:
        A PNG if the result has at most `MAX_LOSSLESS_PIXELS` pixels, and a JPEG otherwise.
    """
    image = _decode_downscaled(_read_header(encoded), max_side)
    if image.width * image.height <= MAX_LOSSLESS_PIXELS:
        return _encode_image(image, "PNG", compress_level=1)
    return _encode_image(image, "JPEG", quality=JPEG_QUALITY)


def compute_content_digest(encoded: bytes) -> bytes:
    """Return a SHA-256 digest that is equal for files that have the same pixels, whatever their formats and metadata.

    An invalid file is hashed by its bytes.

    Args:
        encoded: The file's bytes.
    """
    try:
        image = _read_header(encoded)
        with wrap_decode_errors():
            # The orientation of a photo is ignored, so that a copy without its EXIF block has the same digest.
            if image.format in _JPEG_FORMATS:
                image = image.convert("RGB")
            # Hashing the converted pixels of these modes would merge images that differ by less than one level.
            elif image.mode not in ("I", "F", "I;16", "I;16B"):
                image = convert_to_rgb(image)
            pixels = image.tobytes()
    except ImageDecodeError:
        return hashlib.sha256(encoded).digest()
    return hashlib.sha256(f"{image.width}x{image.height}".encode() + pixels).digest()


def _read_header(encoded: bytes) -> Image.Image:
    if encoded[4:12] in _HEIF_SIGNATURES and ".heic" not in Image.registered_extensions():
        raise ImageDecodeError('HEIC requires pillow-heif: pip install "hf_cflat[heic]"')
    with wrap_decode_errors():
        return Image.open(io.BytesIO(encoded))


def _limit_size(size: tuple[int, int], max_side: int) -> tuple[int, int]:
    width, height = size
    area_scale = max_side * math.sqrt(MAX_AREA_RATIO / (width * height))
    scale = min(1, max_side / min(size), area_scale, _MAX_JPEG_SIDE / max(size))
    return max(1, round(width * scale)), max(1, round(height * scale))


def _decode_image(image: Image.Image, min_side: int | None) -> Image.Image:
    # For HEIC, `draft` would substitute the embedded thumbnail.
    if min_side and image.format in _JPEG_FORMATS:
        with wrap_decode_errors():
            image.draft(None, (min_side, min_side))
    return convert_to_rgb(image)


def _decode_downscaled(image: Image.Image, max_side: int) -> Image.Image:
    image = _decode_image(image, max_side)
    return image.resize(_limit_size(image.size, max_side), Image.Resampling.BICUBIC)


def _encode_image(image: Image.Image, file_format: str, **options: int) -> bytes:
    file = io.BytesIO()
    image.info = {}  # Encoders copy the comment and the ICC profile from here.
    image.save(file, file_format, **options)
    return file.getvalue()
