"""Statistics from several views of each image."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from hf_cflat.continual.inference import make_encoder
from hf_cflat.continual.resolve import resolve_config
from hf_cflat.data import LabeledImages
from hf_cflat.methods import view_features
from hf_cflat.methods.class_statistics import ClassStatistics
from hf_cflat.methods.view_features import ViewFeatures
from hf_cflat.models import PreprocessingConfig, load_classifier
from tests.data.image_files import encode_image


@settings(max_examples=20, derandomize=True, deadline=None)
@given(st.lists(st.integers(0, 11), max_size=30), st.integers(0, 2))
def test_selected_images_count_once_and_their_views_share_the_weight(augmented_images, omitted_remainder):
    labels, image_indices = torch.arange(12) // 6, torch.tensor([*range(12), *augmented_images])
    features = torch.randn(len(image_indices), 4, generator=torch.Generator().manual_seed(0))
    mask = torch.arange(12) % 3 != omitted_remainder
    views = ViewFeatures(features, image_indices, labels).select_images(mask)
    statistics = views.add_to_statistics(ClassStatistics.create_empty(4))

    assert views.test_features.equal(features[:12][mask]) and statistics.counts.tolist() == [4, 4]
    expected_scatter = np.zeros((4, 4))
    for label in range(2):
        rows = (mask & (labels == label))[image_indices]
        weights = 1 / image_indices.bincount()[image_indices][rows].numpy()
        np.testing.assert_allclose(statistics.means[label], np.average(features[rows], 0, weights), atol=1e-5)
        expected_scatter += 4 * np.cov(features[rows].T, aweights=weights, bias=True)
    np.testing.assert_allclose(statistics.scatter, expected_scatter, atol=1e-4)


@pytest.mark.parametrize(("min_crop_area", "is_cropped"), [(0.6, True), (1, False)])
def test_augmented_views_are_bounded_repeatable_and_follow_the_settings(
    make_config, checkpoints, monkeypatch, min_crop_area, is_cropped
):
    monkeypatch.setattr(view_features, "MAX_AUGMENTED_VIEW_COUNT", 6)
    arrays = np.random.default_rng(0).integers(0, 256, (3, 32, 128, 3), np.uint8)
    images = LabeledImages.from_encoded([encode_image(Image.fromarray(array)) for array in arrays], [1, 0, 1])
    model = load_classifier(checkpoints["timm_resnet"], PreprocessingConfig())
    model.add_classes(["a", "b"], torch.Generator())
    encode = make_encoder(model, resolve_config(make_config(min_crop_area=min_crop_area, use_cpu=True)))

    views = ViewFeatures.compute(encode, images, is_augmented=True)
    assert views.image_indices.tolist() == [0, 1, 2, 1, 1, 0, 0, 2, 2]
    assert views.features.equal(ViewFeatures.compute(encode, images, is_augmented=True).features)
    distances = (views.features - views.test_features[views.image_indices])[3:].norm(dim=1)
    assert (distances > 1e-4 * views.features.norm()).tolist() == [is_cropped] * 6
    assert views.features[3].equal(views.features[4]) != is_cropped
