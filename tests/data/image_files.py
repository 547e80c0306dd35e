"""Image files for the tests of decoding, conversion and augmentation."""

import io
import struct
import zlib

import numpy as np

from tests import tiny


def encode_image(image, file_format="PNG", **options):
    file = io.BytesIO()
    image.save(file, file_format, **options)
    return file.getvalue()


def make_noise(seed=0, size=(24, 20)):
    return tiny.make_noisy_image((120, 90, 150), np.random.default_rng(seed), size)


def encode_png_chunk(chunk_type, data):
    return struct.pack(">I", len(data)) + chunk_type + data + struct.pack(">I", zlib.crc32(chunk_type + data))


def encode_16_bit_png(values):
    """Pillow cannot write 16-bit images with several channels."""
    height, width, channel_count = values.shape
    header = struct.pack(">IIBBBBB", width, height, 16, {2: 4, 3: 2, 4: 6}[channel_count], 0, 0, 0)
    rows = b"".join(b"\0" + row.astype(">u2").tobytes() for row in values)
    chunks = [(b"IHDR", header), (b"IDAT", zlib.compress(rows)), (b"IEND", b"")]
    return b"\x89PNG\r\n\x1a\n" + b"".join(encode_png_chunk(*chunk) for chunk in chunks)


def encode_16_bit_tiff(values, byte_order, is_compressed):
    height, width, _ = values.shape
    data = values.astype(f"{byte_order}u2").tobytes()
    data = zlib.compress(data) if is_compressed else data
    tags = {256: width, 257: height, 258: 16, 259: 8 if is_compressed else 1, 262: 2, 273: 122, 277: 3}
    tags |= {278: height, 279: len(data)}
    entries = b"".join(struct.pack(f"{byte_order}HHIHH", tag, 3, 1, value, 0) for tag, value in tags.items())
    header = (b"II" if byte_order == "<" else b"MM") + struct.pack(f"{byte_order}HIH", 42, 8, len(tags))
    return header + entries + bytes(4) + data
