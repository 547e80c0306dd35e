import io
import struct

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from PIL import Image, ImageOps
from transformers.image_utils import load_image

from hf_cflat.data.image_codec import open_image
from hf_cflat.data.image_conversion import ImageDecodeError, convert_to_rgb
from tests.data.image_files import encode_16_bit_png, encode_16_bit_tiff, encode_image, make_noise

pytestmark = [pytest.mark.oldest, pytest.mark.filterwarnings("ignore::UserWarning:PIL")]
quick = settings(max_examples=60, derandomize=True, deadline=None)

MASK = np.pad(np.ones((8, 6), dtype=bool), ((3, 9), (10, 8)))
LEVELS = st.integers(0, 255)
ORIENTATION = 274


def convert_file(encoded):
    """Return the converted pixels, which must be equal for the file and for a PIL image, also on a second call."""
    pixels = np.asarray(open_image(encoded))
    image = Image.open(io.BytesIO(encoded))
    for converted in (convert_to_rgb(image), convert_to_rgb(image), convert_to_rgb(convert_to_rgb(image))):
        assert converted.mode == "RGB" and np.array_equal(converted, pixels)
    return pixels.astype(int)


def convert_array(values, dtype):
    return convert_file(encode_image(Image.fromarray(values.astype(dtype)), "TIFF"))


def measure_contrast(pixels, mask=MASK):
    return np.abs(pixels[mask].mean(0) - pixels[~mask].mean(0)).max()


@pytest.mark.parametrize(
    ("mode", "file_format"),
    [
        *(("1", "PNG"), ("L", "PNG"), ("P", "GIF"), ("RGBA", "PNG"), ("RGB", "WEBP"), ("RGB", "JPEG")),
        *(("CMYK", "JPEG"), ("CMYK", "TIFF"), ("LAB", "TIFF"), ("YCbCr", "JPEG"), ("RGB", "TIFF")),
    ],
)
@pytest.mark.parametrize("orientation", [1, 6])
def test_opaque_8_bit_images_match_a_pipeline(mode, file_format, orientation):
    exif = Image.Exif()
    exif[ORIENTATION] = orientation
    encoded = encode_image(make_noise().convert(mode), file_format, exif=exif)
    assert np.array_equal(convert_file(encoded), load_image(Image.open(io.BytesIO(encoded))))


@quick
@given(st.sampled_from(Image.MODES), st.integers(1, 9), st.integers(1, 9), st.randoms(use_true_random=False))
def test_every_mode_converts_without_modifying_the_image(mode, width, height, generator):
    if mode.startswith("BGR"):  # Deprecated in Pillow 10.4.
        return
    image = Image.frombytes(mode, (width, height), generator.randbytes(4 * width * height))
    original = image.tobytes()
    converted = convert_to_rgb(image)
    assert (converted.mode, converted.size) == ("RGB", (width, height))
    assert (image.mode, image.tobytes()) == (mode, original)


def encode_drawing(encoding, color):
    """Every pixel has `color`, or almost, so only the transparency defines the shape."""
    alpha = Image.fromarray(MASK).convert("L")
    indexed = Image.fromarray(MASK.astype(np.uint8))
    indexed.putpalette([*color, *color])
    if encoding in ("RGBA", "LA", "PA"):
        image = indexed.convert(encoding)
        image.putalpha(alpha)
        return encode_image(image, "TIFF" if encoding == "PA" else "PNG")
    if encoding in ("P", "GIF"):
        return encode_image(indexed, "PNG" if encoding == "P" else "GIF", transparency=0)
    if encoding == "P with alpha table":
        return encode_image(indexed, transparency=bytes([0, 254]))
    if encoding == "16-bit LA":
        return encode_16_bit_png(np.dstack([np.full(MASK.shape, color[0] * 257), MASK * 65535]))
    key = tuple(level ^ 1 for level in color)
    pixels = np.where(MASK[..., None], color, key).astype(np.uint8)
    if encoding == "RGB key":
        return encode_image(Image.fromarray(pixels), transparency=key)
    dtype = np.uint8 if encoding == "L key" else np.uint16
    return encode_image(Image.fromarray(pixels[..., 0].astype(dtype)), transparency=key[0])


@pytest.mark.parametrize(
    "encoding", ["RGBA", "LA", "PA", "P", "GIF", "P with alpha table", "RGB key", "L key", "16-bit key", "16-bit LA"]
)
@settings(quick, max_examples=20)
@given(st.tuples(LEVELS, LEVELS, LEVELS) | st.sampled_from([(0, 0, 0), (128, 128, 128), (255, 255, 255)]))
def test_a_drawing_of_any_color_on_a_transparent_background_is_visible(encoding, color):
    assert measure_contrast(convert_file(encode_drawing(encoding, color))) >= 48


@pytest.mark.parametrize(("colors", "background"), [((0, 90), 255), ((255, 90), 0), ((0, 255), 128)])
def test_the_background_contrasts_with_every_part_of_a_drawing(colors, background):
    image = Image.fromarray(np.array([[(7, 0), (colors[0], 255), (colors[1], 255), (colors[0], 51)]], dtype=np.uint8))
    expected = [background, *colors, 0.8 * background + 0.2 * colors[0]]
    assert convert_file(encode_image(image))[0, :, 0] == pytest.approx(expected, abs=1)


def test_an_alpha_channel_of_zeros_is_ignored():
    image = make_noise()
    image.putalpha(0)
    assert np.array_equal(convert_file(encode_image(image)), make_noise())


@pytest.mark.parametrize(
    ("file_format", "dtype", "scale"),
    [("PNG", "<u2", 257), ("TIFF", "<u2", 257), ("TIFF", ">u2", 257), ("PPM", "<u2", 257), ("TIFF", "f4", 1)],
)
def test_gray_values_that_use_their_nominal_scale_are_scaled_linearly(file_format, dtype, scale):
    gray = make_noise().convert("L")
    image = Image.fromarray((np.asarray(gray, dtype=int) * scale).astype(dtype))
    assert np.array_equal(convert_file(encode_image(image, file_format)), gray.convert("RGB"))


@pytest.mark.parametrize(
    ("dtype", "values"),
    [
        ("u2", st.integers(0, 2**16 - 1)),
        ("i4", st.integers(-(2**31), 2**31 - 1)),
        ("f4", st.floats(allow_nan=False, allow_infinity=False, width=32)),
    ],
)
@quick
@given(data=st.data())
def test_a_shape_of_any_two_values_is_visible(dtype, values, data):
    low, high = sorted(data.draw(st.lists(values, min_size=2, max_size=2, unique=True)))
    pixels = convert_array(np.where(MASK, high, low), dtype)
    assert (pixels[MASK].mean(0) - pixels[~MASK].mean(0)).min() >= 48


@quick
@given(arrays(np.float32, (4, 5)))
def test_any_float_image_converts_monotonically(values):
    is_number = ~np.isnan(values)
    pixels = convert_array(values, "f4")[is_number][np.argsort(values[is_number])]
    assert (np.diff(pixels, axis=0) >= 0).all()


@pytest.mark.parametrize(
    ("dtype", "outlier", "count"),
    [("u2", 65535, 2), ("f4", -9999, 60), ("f4", -3e38, 60), ("f4", np.nan, 60), ("f4", np.inf, 60)],
)
def test_hot_pixels_and_missing_data_do_not_hide_a_small_range(dtype, outlier, count):
    values = np.random.default_rng(0).normal(1000 + 40 * MASK, 3)
    values.flat[-count:] = outlier
    assert measure_contrast(convert_array(values, dtype)[:17], MASK[:17]) >= 48


@pytest.mark.parametrize(
    ("dtype", "first", "second"),
    [
        *(("u2", 20, 140), ("u2", 1000, 1200), ("u2", 500, 3000), ("u2", 10_000, 50_000), ("u2", 200, 51_200)),
        *(("i4", -1000, 1000), ("i4", 10**5, 10**6), ("f4", 0.2, 0.8), ("f4", 1e-6, 2e-6), ("f4", -5, -50)),
        ("f4", 293, 310),
    ],
)
@pytest.mark.parametrize("noise", [0, 0.05])
def test_images_that_differ_only_in_absolute_intensity_are_separable(dtype, first, second, noise):
    generator = np.random.default_rng(0)

    def measure_mean_colors(intensity):
        samples = generator.normal(intensity, noise * abs(intensity), (4, 32, 32))
        return np.array([convert_array(values, dtype).mean((0, 1)) for values in samples])

    differences = measure_mean_colors(first)[:, None] - measure_mean_colors(second)
    # Normalized noise varies the brightness, so a small difference must be in the hue.
    hue_differences = differences - differences.mean(-1, keepdims=True)
    assert any((np.abs(part).min((0, 1)) >= bound).any() for part, bound in ((hue_differences, 10), (differences, 48)))


def test_the_mapping_has_no_jump_between_small_and_large_ranges():
    ramp = np.linspace(0, 1, 64).reshape(8, 8)
    outputs = [convert_array(ramp * maximum, "u2") for maximum in range(7000, 18_000, 100)]
    assert np.abs(np.diff(outputs, axis=0)).max() <= 8


@pytest.mark.parametrize("container", [None, ("<", False), (">", False), ("<", True), (">", True)])
def test_16_bit_color_keeps_its_low_bytes(container):
    def convert_values(values):
        return convert_file(encode_16_bit_tiff(values, *container) if container else encode_16_bit_png(values))

    pixels = convert_values(np.where(MASK[..., None], (200, 20, 110), 20))
    assert pixels[MASK].mean(0) - pixels[~MASK].mean(0) == pytest.approx([159, 0, 79.5], abs=1)
    assert np.array_equal(convert_values(np.asarray(make_noise(), dtype=int) * 256 + 99), make_noise())


def encode_exif(*entries, entry_count=None):
    return b"Exif\0\0II*\0" + struct.pack("<IH", 8, entry_count or len(entries)) + b"".join(entries) + bytes(4)


ROTATED = struct.pack("<HHIHH", ORIENTATION, 3, 1, 6, 0)


@pytest.mark.parametrize("file_format", ["JPEG", "PNG", "WEBP"])
@pytest.mark.parametrize(
    ("exif", "is_rotated"),
    [
        pytest.param(encode_exif(ROTATED, struct.pack("<HHI4s", 282, 2, 3, b"72")), True, id="mistyped tag"),
        pytest.param(encode_exif(ROTATED, struct.pack("<HHII", 34665, 4, 1, 9999)), True, id="dangling IFD"),
        pytest.param(encode_exif(struct.pack("<HHII", 271, 2, 50, 9999), ROTATED), True, id="dangling value"),
        pytest.param(encode_exif(ROTATED, entry_count=9), True, id="truncated"),
        pytest.param(encode_exif(struct.pack("<HHII", ORIENTATION, 4, 1, 6)), True, id="long orientation"),
        pytest.param(encode_exif(struct.pack("<HHIHH", ORIENTATION, 3, 1, 99, 0)), False, id="unknown orientation"),
        pytest.param(b"not an exif block", False, id="no header"),
        pytest.param(b"Exif\0\0II*\0", False, id="short header"),
    ],
)
def test_malformed_exif_is_ignored_except_for_a_readable_orientation(file_format, exif, is_rotated):
    expected = np.asarray(Image.open(io.BytesIO(encode_image(make_noise(), file_format))))
    pixels = convert_file(encode_image(make_noise(), file_format, exif=exif))
    assert np.array_equal(pixels, np.rot90(expected, -is_rotated))


@quick
@given(st.binary(max_size=40), st.sampled_from(["JPEG", "PNG"]))
def test_arbitrary_exif_bytes_do_not_prevent_decoding(tail, file_format):
    encoded = encode_image(make_noise(), file_format, exif=b"Exif\0\0II*\0\x08\0\0\0\x02\0\x12\x01" + tail)
    assert sorted(open_image(encoded).size) == [20, 24]


@pytest.mark.parametrize("orientation", range(1, 9))
def test_every_orientation_is_applied_as_pillow_does(orientation):
    exif = Image.Exif()
    exif[ORIENTATION] = orientation
    encoded = encode_image(make_noise(), exif=exif)
    assert np.array_equal(convert_file(encoded), ImageOps.exif_transpose(Image.open(io.BytesIO(encoded))))


def test_heic_is_decoded_and_rotated_once():
    exif = Image.Exif()
    exif[ORIENTATION] = 6
    pixels = convert_file(encode_image(Image.fromarray(MASK).convert("RGB"), "HEIF", exif=exif.tobytes(), quality=95))
    assert np.array_equal(pixels[..., 0] > 127, np.rot90(MASK, -1))


def test_heic_without_the_extra_names_it(monkeypatch):
    encoded = encode_image(make_noise(), "HEIF")
    monkeypatch.delitem(Image.registered_extensions(), ".heic")
    with pytest.raises(ImageDecodeError, match=r"pip install .hf_cflat\[heic\]"):
        open_image(encoded)
