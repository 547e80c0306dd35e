"""Herding, the memory's quota, and the removal of metadata from exemplars."""

import io

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import ExifTags, Image, ImageOps
from PIL.PngImagePlugin import PngInfo
from torch.nn.functional import normalize

from hf_cflat.data import LabeledImages, Task
from hf_cflat.formats.migrations import migrate_exemplars
from hf_cflat.methods.exemplar_memory import ExemplarMemory, select_by_herding

SECRET = "confidential"


def make_noise_image(seed=0, size=(20, 24)):
    return Image.fromarray(np.random.default_rng(seed).integers(0, 256, (*size, 3), dtype=np.uint8))


def encode_image(image, file_format="PNG", **options):
    file = io.BytesIO()
    image.save(file, file_format, **options)
    return file.getvalue()


def encode_with_metadata(image, file_format):
    exif = Image.Exif()
    exif[ExifTags.Base.Artist] = SECRET
    exif[ExifTags.Base.Orientation] = 6
    exif[ExifTags.IFD.GPSInfo] = {ExifTags.GPS.GPSMapDatum: SECRET}
    text = PngInfo()
    text.add_text("Description", SECRET)
    options = {"exif": exif, "pnginfo": text, **dict.fromkeys(("xmp", "comment", "icc_profile"), SECRET.encode())}
    encoded = encode_image(image, file_format, **options)
    assert SECRET.encode() in encoded
    return encoded + SECRET.encode()  # Cameras append data after the end of the image.


def decode_pixels(encoded):
    return np.asarray(ImageOps.exif_transpose(Image.open(io.BytesIO(encoded))).convert("RGB"))


def compute_color_features(images):
    files = images.encoded(range(len(images)))
    return torch.tensor(np.array([decode_pixels(file).mean((0, 1)) - 100 for file in files]))


def make_task(index, files):
    images = LabeledImages.from_encoded(files, [index] * len(files))
    return Task(index, index, [str(index)], images, images)


def get_stored_bytes(memory):
    return memory.state_dict()["bytes"].numpy().tobytes()


@given(st.integers(1, 12), st.integers(1, 15), st.integers(0, 99))
def test_herding_equals_a_brute_force_search(row_count, quota, seed):
    features = normalize(torch.randn(row_count, 5, generator=torch.Generator().manual_seed(seed)).double())
    expected = []
    for _ in range(min(row_count, quota)):
        distances = torch.stack(
            [(features.mean(0) - features[[*expected, row]].mean(0)).norm() for row in range(row_count)]
        )
        distances[expected] = torch.inf
        expected.append(int(distances.argmin()))
    selected_rows = select_by_herding(features, quota)
    # Two rows are equally far from their mean, so rounding decides their order.
    assert selected_rows == expected or (row_count == 2 and len(set(selected_rows)) == len(expected))


def test_a_smaller_quota_keeps_the_first_exemplars_and_returns_their_means():
    memory = ExemplarMemory(image_size=16)
    first_task = make_task(0, [encode_image(make_noise_image(seed)) for seed in range(8)])
    memory.update(first_task, 6, compute_color_features)
    first_exemplars = memory.by_class[0]
    means = memory.update(make_task(1, [encode_image(make_noise_image(10))]), 3, compute_color_features)

    assert len(first_exemplars) == 6 and memory.by_class[0] == first_exemplars[:3] and len(memory.by_class[1]) == 1
    features = normalize(compute_color_features(memory.get_images()))
    torch.testing.assert_close(means, normalize(torch.stack([features[:3].mean(0), features[3]])))
    reloaded = ExemplarMemory(16)
    reloaded.load_state_dict(memory.state_dict())
    assert reloaded.by_class == memory.by_class and reloaded.task_counts == [1, 1]


def test_large_images_are_downscaled():
    memory = ExemplarMemory(16)
    memory.update(make_task(0, [encode_image(make_noise_image(size=(600, 900)), "JPEG")]), 1, compute_color_features)
    assert decode_pixels(memory.by_class[0][0]).shape == (32, 48, 3)


@pytest.mark.parametrize("file_format", ["JPEG", "PNG", "WEBP"])
@pytest.mark.parametrize("size", [(20, 24), (260, 300)])
def test_exemplars_keep_their_upright_pixels_and_no_metadata(file_format, size):
    smooth_image = make_noise_image(size=(3, 4)).resize(size[::-1], Image.Resampling.BILINEAR)
    original = encode_with_metadata(smooth_image, file_format)
    memory = ExemplarMemory(224)
    memory.update(make_task(0, [original]), 1, compute_color_features)

    stored = get_stored_bytes(memory)
    stored_image = Image.open(io.BytesIO(stored))
    assert SECRET.encode() not in stored and not stored_image.getexif() and stored_image.size == size
    assert [key for key in stored_image.info if not key.startswith("jfif")] == []
    mean_error = np.abs(np.asarray(stored_image) - decode_pixels(original).astype(float)).mean()
    assert mean_error <= (1 if stored_image.format == "JPEG" else 0)


@pytest.mark.parametrize("learns_another_task", [False, True])
def test_exemplars_of_an_earlier_format_lose_their_metadata_once(learns_another_task):
    original = encode_with_metadata(make_noise_image(size=(260, 300)), "JPEG")
    state = {
        "bytes": torch.frombuffer(bytearray(original), dtype=torch.uint8),
        "image_lengths": torch.tensor([len(original)]),
        "class_sizes": torch.tensor([1]),
    }
    memory = ExemplarMemory(224)
    memory.load_state_dict(migrate_exemplars(state))
    if learns_another_task:
        memory.update(make_task(1, [encode_image(make_noise_image())]), 1, compute_color_features)
        assert SECRET.encode() not in memory.by_class[0][0]
    assert SECRET.encode() not in get_stored_bytes(memory)

    # A second JPEG encoding would change the bytes, and lose quality with every task.
    reloaded = ExemplarMemory(224)
    reloaded.load_state_dict(migrate_exemplars(memory.state_dict()))
    assert get_stored_bytes(reloaded) == get_stored_bytes(memory)
