import pickle

import numpy as np
import pytest
import torch
import transformers as hf
from PIL import Image

from hf_cflat.models import Preprocessing, PreprocessingConfig
from hf_cflat.models.preprocessing import adjust_processor
from tests.data.image_files import make_noise


def make_square(side):
    return {"height": side, "width": side}


def make_timm_processor(crop_mode, crop_pct):
    return hf.TimmWrapperImageProcessor({"input_size": [3, 224, 224], "crop_mode": crop_mode, "crop_pct": crop_pct})


@pytest.mark.parametrize(
    ("processor", "expected_geometry"),
    [
        (hf.ViTImageProcessor(size=make_square(8)), ("squash", 1)),
        (hf.ViTImageProcessor(size=make_square(224)), ("squash", 1)),
        (hf.SiglipImageProcessor(size=make_square(512)), ("squash", 1)),
        (hf.ConvNextImageProcessor(size={"shortest_edge": 384}), ("squash", 1)),
        (hf.DeiTImageProcessor(size=make_square(256), crop_size=make_square(224)), ("squash", 0.875)),
        (hf.BitImageProcessor(size={"shortest_edge": 256}, crop_size=make_square(224)), ("center", 0.875)),
        (hf.MobileViTImageProcessor(size={"shortest_edge": 40}, crop_size=make_square(32)), ("center", 0.8)),
        (make_timm_processor("center", 0.875), ("center", 0.875)),
        (make_timm_processor("squash", 1.0), ("squash", 1)),
        (make_timm_processor("border", 1.0), ("border", 1)),
    ],
    ids=lambda value: type(value).__name__,
)
def test_probes_measure_the_geometry_and_a_view_keeps_every_pixel_value(processor, expected_geometry):
    preprocessing, images = Preprocessing(processor), [make_noise(size=(300, 170))]
    assert preprocessing.geometry == expected_geometry
    expected = processor(images, return_tensors="pt").pixel_values
    torch.testing.assert_close(preprocessing.scale(preprocessing.resize(images)), expected, atol=2e-5, rtol=0)


@pytest.mark.parametrize("settings", [{}, {"test_crop_fraction": 0.8}, {"image_size": 48}], ids=str)
@pytest.mark.parametrize(
    "processor",
    [
        hf.MobileViTImageProcessor(size={"shortest_edge": 36}, crop_size=make_square(32)),
        hf.EfficientNetImageProcessor(size=make_square(32)),
        hf.CLIPImageProcessor(size={"shortest_edge": 32}, crop_size=make_square(32)),
        hf.TextNetImageProcessor(size={"shortest_edge": 32}),
    ],
    ids=lambda value: type(value).__name__,
)
def test_training_and_test_images_keep_the_checkpoints_scaling_and_channel_order(processor, settings):
    size, color = settings.get("image_size", 32), (200, 90, 10)
    image = Image.new("RGB", (100, 50), color)
    expected = processor([image], return_tensors="pt").pixel_values[:, :, :1, :1].expand(1, 3, size, size)
    preprocessing = pickle.loads(pickle.dumps(adjust_processor(processor, PreprocessingConfig(**settings))))
    torch.testing.assert_close(preprocessing([image]), expected, atol=1e-4, rtol=0)
    batch = torch.from_numpy(np.full((1, size, size, 3), color, np.uint8)).permute(0, 3, 1, 2)
    assert preprocessing.resize([image]).equal(batch)
    torch.testing.assert_close(preprocessing.scale(batch), expected, atol=1e-4, rtol=0)


def test_disabled_normalization_gives_the_unit_interval_for_efficientnet():
    settings = PreprocessingConfig(normalize_images=False)
    preprocessing = adjust_processor(hf.EfficientNetImageProcessor(size=make_square(32)), settings)
    assert preprocessing([Image.new("RGB", (9, 9), (255, 0, 51))])[0, :, 0, 0].tolist() == pytest.approx([1, 0, 0.2])


def test_scale_creates_its_constants_once_for_each_device():
    preprocessing = Preprocessing(hf.ViTImageProcessor(size=make_square(8)))
    batch = torch.empty(1, 3, 8, 8, device="meta")
    preprocessing.scale(batch)
    with torch.profiler.profile() as profile:
        preprocessing.scale(batch)
    operators = {event.name for event in profile.events()}
    assert "aten::addcmul" in operators and "aten::_to_copy" not in operators
