"""APER and FeCAM, whose classifiers are closed forms of the features under the first task's adapters."""

import numpy as np
import torch
from scipy.spatial.distance import cdist
from sklearn.preprocessing import normalize

from hf_cflat import ContinualLearner
from hf_cflat.methods.fecam import compute_whitening_matrix
from tests import tiny
from tests.methods.setups import create_method, finish_task, make_task, preprocess


def learn_with_random_adapters(method, color_dataset):
    """Return the pixel values of two tasks, as classes × images."""
    images = []
    for index in (0, 1):
        method.begin_task(make_task(color_dataset, index, images_per_class=8), torch.Generator().manual_seed(index))
        assert (method.training_images() is None) == (index == 1)
        if index == 0:
            for adapter in method.model.adapter_sets[0]:
                torch.nn.init.normal_(adapter.up.weight)
        finish_task(method)
        images.append(preprocess(method.model, method.task.train).unflatten(0, (8, 2)).transpose(0, 1))
    return torch.cat(images)


@torch.no_grad()
def test_aper_is_the_nearest_mean_in_angle_of_the_plain_and_the_adapted_features(checkpoints, color_dataset):
    method = create_method("aper", checkpoints["vit"])
    pixel_values, model = learn_with_random_adapters(method, color_dataset).flatten(0, 1), method.model
    plain = model.backbone.network(pixel_values).logits
    adapted = model.transformer.compute_features(model.transformer.embed(pixel_values), model.adapter_sets[0])
    assert (plain - adapted).abs().max() > 0.01
    features = torch.cat([plain, adapted], 1)
    expected = 1 - cdist(features, features.view(4, 8, -1).mean(1), "cosine")
    np.testing.assert_allclose(model(pixel_values).logits / features.norm(dim=1, keepdim=True), expected, atol=1e-5)


@torch.no_grad()
def test_fecam_scores_by_scipys_mahalanobis_distance(checkpoints, color_dataset):
    method = create_method("fecam", checkpoints["vit"], shrinkage=0.5)
    output = method.model(learn_with_random_adapters(method, color_dataset).flatten(0, 1))
    features = normalize(output.features.double())
    for label, class_features in enumerate(np.split(features, 4)):
        covariance = np.cov(class_features.T)
        covariance += 0.5 * covariance.diagonal().mean() * np.eye(16)
        deviations = np.sqrt(covariance.diagonal())
        precision = np.linalg.inv(covariance / np.outer(deviations, deviations))
        distances = cdist(features, class_features.mean(0, keepdims=True), "mahalanobis", VI=precision)[:, 0]
        np.testing.assert_allclose(output.logits[:, label], -(distances**2), rtol=1e-3)


def test_a_class_of_one_image_has_the_euclidean_metric():
    torch.testing.assert_close(compute_whitening_matrix(torch.randn(1, 5).double(), 1.0), torch.eye(5).double())


def test_fecam_without_adapter_training_has_the_checkpoints_features(make_config, color_dataset):
    learner = ContinualLearner(make_config(method="fecam", method_options={"train_adapters": False}, num_tasks=1))
    results = learner.train(color_dataset)
    assert learner.history[0].counts.steps == 0 and results["last_accuracy"] >= 90
    pixel_values = torch.randn(2, 3, tiny.SIZE, tiny.SIZE)
    expected = tiny.make_network().vit(pixel_values).last_hidden_state[:, 0]
    torch.testing.assert_close(learner.model(pixel_values).features, expected)
