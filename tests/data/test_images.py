import hashlib
import io
import re
import struct
from functools import partial

import datasets
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from PIL.PngImagePlugin import PngInfo

from hf_cflat import InputError
from hf_cflat.data import LabeledImages, Split
from hf_cflat.data.image_codec import compute_content_digest, open_image, reencode_image
from hf_cflat.data.images import ENCODED_IMAGE
from hf_cflat.data.views import ViewTransform
from tests.data.image_files import encode_image, encode_png_chunk, make_noise

pytestmark = pytest.mark.oldest


def stack_images(images):
    return torch.tensor(np.stack(images))


def encode_with_metadata(image, file_format):
    exif, text = Image.Exif(), PngInfo()
    exif[271] = "private make"
    text.add_text("comment", "private text")
    options = {"comment": b"private comment", "xmp": b"private xmp", "icc_profile": b"private profile"}
    return encode_image(image, file_format, exif=exif, pnginfo=text, **options)


@pytest.mark.parametrize("file_format", ["PNG", "JPEG", "WEBP", "HEIF"])
def test_verify_rejects_a_truncated_image(file_format):
    encoded = encode_image(make_noise(size=(100, 100)), file_format)
    with pytest.raises(InputError, match=r"^Cannot read an image of class 'dog' \(.*\)\. Replace or remove that"):
        LabeledImages.from_encoded([encoded, encoded[: len(encoded) // 2]], [0, 1]).verify(["cat", "dog"])


def test_verify_names_the_first_ten_invalid_images():
    valid = encode_image(make_noise())
    too_large = valid[:8] + encode_png_chunk(b"IHDR", struct.pack(">IIBBBBB", 20000, 20000, 8, 2, 0, 0, 0)) + valid[33:]
    images = LabeledImages.from_encoded([b"text", valid, too_large, *[b""] * 10], range(13))
    with pytest.raises(InputError, match=r"'a' \(not an image.*'c' \(.*limit of 178,956,970 pixels.* and 2 more"):
        images.verify("abcdefghijklm")


def test_verify_digests_the_labels_and_then_the_files():
    files = [encode_image(make_noise()), encode_image(make_noise(), "JPEG")]
    expected = hashlib.sha256(struct.pack("=2q", 1, 0) + b"".join(files)).hexdigest()
    assert LabeledImages.from_encoded(files, [1, 0]).verify(["a", "b"]) == expected


@pytest.mark.parametrize("file_bytes", [1, 30_000])
def test_an_interrupt_stops_verify_within_one_batch(monkeypatch, file_bytes):
    calls = []

    def interrupt_first_call(encoded, min_side):
        calls.append(encoded)
        if len(calls) == 1:
            raise KeyboardInterrupt

    monkeypatch.setattr("hf_cflat.data.images.open_image", interrupt_first_call)
    with pytest.raises(KeyboardInterrupt):
        LabeledImages.from_encoded([bytes(file_bytes)] * 200, [0] * 200).verify(["a"])
    assert len(calls) <= 64


@pytest.mark.parametrize("size", [(24, 20), (120, 100)])
@pytest.mark.parametrize("damage", ["delete", "truncate", "overwrite"])
def test_an_image_damaged_after_verification_is_named_by_every_reader(tmp_path, size, damage):
    paths = [tmp_path / f"{index}.png" for index in range(3)]
    for path in paths:
        make_noise(size=size).save(path)
    table = datasets.Dataset.from_dict({"image": list(map(str, paths))}).cast_column("image", ENCODED_IMAGE)
    images = LabeledImages(table, np.arange(3))
    images.verify("abc")
    if damage == "delete":
        paths[1].unlink()
    else:
        paths[1].write_bytes(paths[1].read_bytes()[:-200] if damage == "truncate" else b"text")
    readers = [
        lambda rows: ViewTransform(16).decode(images.get_entries(rows), rows),
        partial(images.preprocess, transform=stack_images),
        partial(images.map_encoded, partial(reencode_image, max_side=32)),
    ]
    for read_rows in readers:
        with pytest.raises(InputError, match=rf"^Cannot read {re.escape(str(paths[1]))} \(.*\)\. Restore .*\Z"):
            read_rows([2, 1, 0])


def test_from_encoded_bounds_the_size_of_each_arrow_chunk(monkeypatch):
    monkeypatch.setattr("hf_cflat.data.images.MAX_CHUNK_BYTES", 250)
    files = [bytes([index]) * 100 for index in range(5)]
    images = LabeledImages.from_encoded(files, range(5))
    assert [len(chunk) for chunk in (images + images).table.data.column("image").chunks] == [2, 2, 1] * 2
    assert images.select(np.array([4, 0, 2])).encoded(range(3)) == [files[4], files[0], files[2]]
    assert (LabeledImages.from_encoded([], []) + images).encoded(range(5)) == files


@pytest.mark.parametrize("file_format", ["PNG", "JPEG", "WEBP", "TIFF"])
@pytest.mark.parametrize("side", [8, 300])
def test_stored_copies_have_no_metadata(file_format, side):
    for size in ((24, 20), (260, 260)):
        original = encode_with_metadata(make_noise(size=size), file_format)
        copy = reencode_image(original, side)
        assert b"private" in original and b"private" not in copy
        assert all(key.startswith("jfif") for key in Image.open(io.BytesIO(copy)).info)


@pytest.mark.parametrize(("mode", "file_format"), [("RGB", "PNG"), ("RGB", "JPEG"), ("LA", "PNG"), ("F", "TIFF")])
def test_reencoding_a_small_image_is_lossless(mode, file_format):
    original = encode_image(make_noise().convert(mode), file_format)
    copy = reencode_image(original, 32)
    assert np.array_equal(Image.open(io.BytesIO(copy)), open_image(original)) and copy[-64:] != original[-64:]


@settings(max_examples=40, derandomize=True, deadline=None)
@given(st.integers(1, 3000), st.integers(1, 60), st.booleans())
def test_reencoding_bounds_the_size_and_keeps_the_aspect_ratio(long_side, short_side, is_portrait):
    width, height = (short_side, long_side) if is_portrait else (long_side, short_side)
    copy = open_image(reencode_image(encode_image(Image.new("L", (width, height))), 16))
    scale = min(1, 16 / min(width, height), 64 / (width * height) ** 0.5)
    assert copy.size == pytest.approx((width * scale, height * scale), abs=1)


@pytest.mark.parametrize("file_format", ["PNG", "JPEG", "WEBP", "TIFF"])
def test_the_content_digest_depends_on_the_pixels_and_not_on_the_metadata(file_format):
    digest = compute_content_digest(encode_image(make_noise(), file_format))
    assert compute_content_digest(encode_with_metadata(make_noise(), file_format) + b"trailer") == digest
    assert compute_content_digest(encode_image(make_noise(seed=1), file_format)) != digest


@pytest.mark.parametrize("mode", ["RGB", "L"])
def test_the_content_digest_of_a_jpeg_equals_that_of_its_lossless_copies(mode):
    image = make_noise().convert(mode)
    jpeg = encode_image(image, "JPEG")
    copies = [encode_image(Image.open(io.BytesIO(jpeg)), "PNG"), encode_image(image, "JPEG", progressive=True)]
    assert set(map(compute_content_digest, copies)) == {compute_content_digest(jpeg)}


def test_the_content_digest_separates_invalid_files_and_small_differences():
    files = [encode_image(Image.new("I;16", (4, 4), value)) for value in (30_000, 30_001)]
    files += [b"", b"text", b"\xff\xd8\xff", b"\xff\xd8\xffdata"]
    assert len(set(map(compute_content_digest, files))) == len(files)


def test_verification_decodes_only_the_images_that_hashing_could_not(monkeypatch):
    files = [encode_image(make_noise(), "JPEG"), encode_image(make_noise(), "PNG")[:-200]]
    images = LabeledImages.from_encoded(files, [0, 1])
    hashes = Split(images, ["a", "b"]).compute_hashes()
    decoded = []
    monkeypatch.setattr("hf_cflat.data.images.open_image", lambda file, **_: decoded.append(file) or open_image(file))
    with pytest.raises(InputError, match=r"^Cannot read an image of class 'b' "):
        images.verify("ab", hashes)
    assert decoded == files[1:]
