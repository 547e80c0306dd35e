import pickle
import random

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from scipy.stats import ks_2samp
from torchvision.transforms import v2
from transformers import BitImageProcessor, DeiTImageProcessor, TrainingArguments, ViTImageProcessor

from hf_cflat.continual.decoder_pool import DecoderPool
from hf_cflat.continual.training_batches import TrainingBatches
from hf_cflat.continual.view_loader import ViewLoader
from hf_cflat.data import AugmentationConfig, LabeledImages, StepSampler
from hf_cflat.data.resampling import resample_boxes
from hf_cflat.data.views import Views
from hf_cflat.models import Preprocessing
from tests.data.image_files import encode_image, make_noise

pytestmark = pytest.mark.oldest
UNSCALED = {"do_normalize": False, "do_rescale": False}
AUGMENTATIONS = ["view_crop", "resized_crop", "padded_crop"]


def make_dataset(images, size=16, seed=0, processor=None, **config):
    """Its one batch an epoch has every image. Pixel values are from 0 to 255."""
    labeled = LabeledImages.from_encoded([encode_image(image, "PNG") for image in images], range(len(images)))
    processor = processor or ViTImageProcessor(size={"height": size, "width": size}, **UNSCALED)
    args = TrainingArguments(use_cpu=True)
    sampler = StepSampler(len(images), seed, len(images), len(images))
    loader = ViewLoader(args, DecoderPool(args))
    return TrainingBatches(labeled, sampler, loader, Preprocessing(processor), AugmentationConfig(**config))


def load_batch(dataset, draws):
    dataset.sampler = [list(draws)]
    return dataset.__getitems__(list(draws))


def draw_pixels(dataset, draws):
    return load_batch(dataset, draws)["pixel_values"].permute(0, 2, 3, 1).numpy()


def make_coordinate_image(width, height):
    """The red and green channels are the pixel center's x and y, as fractions of 255."""
    x, y = np.meshgrid((np.arange(width) + 0.5) / width, (np.arange(height) + 0.5) / height)
    return Image.fromarray((255 * np.dstack([x, y, 0 * x])).round().astype(np.uint8))


def measure_boxes(pixels):
    """Return the (left, top, right, bottom) of each crop of a coordinate image, as fractions."""
    return np.concatenate([pixels[:, 0, 0, :2], pixels[:, -1, -1, :2]], axis=1) / 255


@pytest.mark.parametrize("augmentation", AUGMENTATIONS)
def test_a_draw_depends_only_on_the_seed_and_its_index(augmentation):
    def make_seeded(seed):
        images = [make_noise(index) for index in range(3)]
        return make_dataset(images, seed=seed, augmentation=augmentation, horizontal_flip=True)

    dataset = make_seeded(0)
    states = random.getstate(), torch.get_rng_state(), pickle.dumps(np.random.get_state())
    expected = draw_pixels(dataset, range(24))
    assert random.getstate() == states[0] and torch.get_rng_state().equal(states[1])
    assert pickle.dumps(np.random.get_state()) == states[2]
    other_dataset = make_seeded(0)
    reversed_draws = [draw_pixels(other_dataset, [draw])[0] for draw in reversed(range(24))]
    np.testing.assert_allclose(reversed_draws[::-1], expected, atol=1e-4)
    assert not np.array_equal(expected[:12], expected[12:])
    assert not np.array_equal(draw_pixels(make_seeded(1), range(24)), expected)


def test_a_batch_has_labels_and_counts_distinct_draws():
    dataset = make_dataset([make_noise(index) for index in range(3)])
    batches = [load_batch(dataset, draws) for draws in ([1, 5], [4, 4], [])]
    assert [batch["labels"].tolist() for batch in batches] == [[1, 2], [1, 1], [0, 0]]
    assert [batch["count"] for batch in batches] == [2, 1, 0]


@pytest.mark.parametrize("augmentation", ["view_crop", "resized_crop"])
@pytest.mark.parametrize("side", [9, 16, 30])
def test_without_cropping_an_image_is_only_resized(augmentation, side):
    image = make_noise(size=(side, side))
    pixels = draw_pixels(make_dataset([image], augmentation=augmentation, min_crop_area=1), range(20))
    # Pillow rounds to 8 bits after each of its two passes.
    assert np.abs(pixels - np.asarray(image.resize((16, 16), Image.Resampling.BILINEAR))).max() < 1.01


@given(st.integers(1, 40), st.integers(1, 24), st.data())
def test_resampling_equals_pillows_crop_and_resize(side, size, data):
    (left, right), (top, bottom) = (
        sorted(data.draw(st.sets(st.integers(0, side), min_size=2, max_size=2))) for _ in range(2)
    )
    image = make_noise(size=(side, side)).convert("F")
    expected = np.asarray(image.crop((left, top, right, bottom)).resize((size, size), Image.Resampling.BILINEAR))
    boxes = torch.tensor([[left, top, right, bottom], [right, top, left, bottom]]).float()
    result = resample_boxes(torch.tensor(np.array([[image], [image]])), boxes, size)
    np.testing.assert_allclose(result[:, 0], [expected, expected[:, ::-1]], atol=5e-3)


@pytest.mark.parametrize(("config", "expected"), [({}, 0), ({"horizontal_flip": True}, pytest.approx(0.5, abs=0.1))])
def test_images_are_mirrored_only_on_request(config, expected):
    boxes = measure_boxes(draw_pixels(make_dataset([make_coordinate_image(32, 32)], **config), range(200)))
    assert (boxes[:, 0] > boxes[:, 2]).mean() == expected


def get_center_square(width, height):
    half_side = 0.875 * min(width, height) / 2
    return width / 2 - half_side, height / 2 - half_side, width / 2 + half_side, height / 2 + half_side


@settings(max_examples=25, derandomize=True, deadline=None)
@given(st.integers(64, 640), st.booleans(), st.booleans())
def test_default_crops_stay_in_the_test_view_and_half_are_all_of_it(long_side, is_portrait, is_centered):
    size = (64, long_side) if is_portrait else (long_side, 64)
    center_crop = BitImageProcessor(size={"shortest_edge": 64}, crop_size={"height": 56, "width": 56}, **UNSCALED)
    dataset = make_dataset([make_coordinate_image(*size)], size=56, processor=center_crop if is_centered else None)
    boxes = measure_boxes(draw_pixels(dataset, range(60)))
    view = np.divide(get_center_square(*size) if is_centered else (0, 0, *size), size * 2)
    assert (boxes[:, :2] >= view[:2] - 0.01).all() and (boxes[:, 2:] <= view[2:] + 0.01).all()
    areas = np.prod((boxes[:, 2:] - boxes[:, :2]) * 56 / 55 / (view[2:] - view[:2]), axis=1)
    assert 0.5 <= areas.min() <= 0.75
    assert (np.abs(boxes - view) <= 0.025).all(axis=1).mean() >= 0.4


@pytest.mark.parametrize("size", [(64, 64), (64, 40), (12, 64), (64, 2)])
def test_resized_crop_has_the_distribution_of_torchvision(size):
    image = make_coordinate_image(*size)
    dataset = make_dataset([image], size=32, augmentation="resized_crop", min_crop_area=0.05)
    torch.manual_seed(0)
    crops = [v2.RandomResizedCrop.get_params(image, (0.05, 1), (3 / 4, 4 / 3)) for _ in range(400)]
    expected = [(left, top, left + width, top + height) for top, left, height, width in crops]
    views = Views(torch.empty(400, 3, 64, 64), [size] * 400)
    boxes = dataset.augmenter.sample_parameters(range(400), views)[:, :4].numpy() / 64
    assert ks_2samp((boxes * (size * 2)).round(), expected, method="asymp").pvalue.min() > 0.001
    # A corner of the result shows the box's corner, to within one pixel of the original.
    assert (np.abs(measure_boxes(draw_pixels(dataset, range(400))) - boxes) <= 0.02 + np.divide(1, size * 2)).all()


def test_padded_crop_shifts_by_at_most_four_pixels_and_varies_the_brightness():
    dataset = make_dataset([Image.new("RGB", (32, 32), (100, 100, 100))], size=32, augmentation="padded_crop")
    pixels = draw_pixels(dataset, range(300))
    assert set((pixels[:, :, 16, 0] == 0).sum(1).tolist()) == {0, 1, 2, 3, 4}
    centers = pixels[:, 16, 16, 0]
    assert 75 <= centers.min() <= 77 and 122 <= centers.max() <= 125


@pytest.mark.parametrize(
    ("processor_class", "sizes"),
    [
        (ViTImageProcessor, {"size": {"height": 32, "width": 32}}),
        (DeiTImageProcessor, {"size": {"height": 40, "width": 40}, "crop_size": {"height": 32, "width": 32}}),
        (BitImageProcessor, {"size": {"shortest_edge": 40}, "crop_size": {"height": 32, "width": 32}}),
    ],
)
@pytest.mark.parametrize("size", [(64, 64), (400, 100), (50, 500)])
def test_an_uncropped_draw_matches_the_test_transform(processor_class, sizes, size):
    processor, image = processor_class(**sizes), make_noise(size=size)
    pixel_values = load_batch(make_dataset([image], processor=processor, min_crop_area=1), [0])["pixel_values"]
    torch.testing.assert_close(pixel_values, processor(image, return_tensors="pt").pixel_values, atol=1e-5, rtol=0)


def test_resampling_is_in_fp32_under_autocast():
    pixels = torch.randint(256, (1, 3, 8, 8), generator=torch.Generator().manual_seed(0), dtype=torch.uint8)
    boxes = torch.tensor([[1.0, 0, 8, 7]])
    with torch.autocast("cpu", torch.bfloat16):
        actual = resample_boxes(pixels, boxes, 5)
    torch.testing.assert_close(actual, resample_boxes(pixels, boxes, 5), atol=0, rtol=0)
