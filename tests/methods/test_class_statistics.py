"""The statistics and the closed-form solutions of `damped_lda`, against scikit-learn and direct computation."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.spatial.distance import cdist
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.linear_model import Ridge
from sklearn.model_selection import LeaveOneOut, cross_val_predict
from torch.nn.functional import linear

from hf_cflat.methods.class_statistics import ClassStatistics, Drift, fit_drift
from hf_cflat.methods.mahalanobis import compute_margins
from tests.methods.setups import compute_lda_logits

WIDTH = 6


def make_features(class_sizes, seed=0):
    """Return correlated Gaussian features far from the origin, and their labels, in random order."""
    generator = torch.Generator().manual_seed(seed)
    labels = torch.arange(len(class_sizes)).repeat_interleave(torch.tensor(class_sizes))
    labels = labels[torch.randperm(len(labels), generator=generator)]
    means, noise, mixing = (
        torch.randn(row_count, WIDTH, generator=generator, dtype=torch.float64)
        for row_count in (len(class_sizes), len(labels), WIDTH)
    )
    return 5 + means[labels] + noise @ mixing, labels


def fit_statistics(features, labels):
    return ClassStatistics.create_empty(WIDTH).to("cpu", features.dtype).add_features(features, labels)


@pytest.mark.parametrize("shrinkage", [0.05, 0.5, 1.0])
@pytest.mark.parametrize("class_sizes", [(20, 20, 20), (40, 3, 11, 2)])
def test_head_equals_scikit_learn(class_sizes, shrinkage):
    features, labels = make_features(class_sizes)
    statistics = fit_statistics(features.float(), labels)
    factors = statistics.compute_mean_factors(shrinkage)
    assert factors.eq(1).all() == (len(set(class_sizes)) == 1)
    expected = compute_lda_logits(features, labels, shrinkage, factors)
    logits = linear(features.float(), *statistics.solve_head(shrinkage))
    torch.testing.assert_close(logits.log_softmax(1), expected.log_softmax(1), atol=1e-4, rtol=1e-4)


def draw_isotropic_features(class_sizes, separation, width=128):
    """Return features of unit variance around means of deviation `separation`, their labels, and those means."""
    generator = torch.Generator().manual_seed(0)
    means = separation * torch.randn(len(class_sizes), width, generator=generator)
    labels = torch.arange(len(class_sizes)).repeat_interleave(torch.tensor(class_sizes))
    return means[labels] + torch.randn(len(labels), width, generator=generator), labels, means


def test_mean_factors_equal_their_closed_form_for_gaussian_classes():
    sizes = torch.tensor([1, 2, 5, 40]).repeat(100)
    features, labels, _ = draw_isotropic_features(sizes.tolist(), separation=0.5)
    factors = ClassStatistics.create_empty(128).add_features(features, labels).compute_mean_factors(0.3)
    # Each coordinate of a sample mean has the variance 0.5² + 1 / size.
    torch.testing.assert_close(factors[:, 0], ((0.25 + 1 / 40) / (0.25 + 1 / sizes)).sqrt(), atol=0, rtol=0.02)


@pytest.mark.parametrize("class_sizes", [[30, 2], [30] * 4 + [2], [30] * 16 + [2] * 4])
def test_class_of_two_images_is_predicted_beside_large_classes(class_sizes):
    features, labels, means = draw_isotropic_features(class_sizes, separation=0.4)
    test_labels = torch.arange(len(class_sizes)).repeat(200)
    test_features = means[test_labels] + torch.randn(len(test_labels), 128, generator=torch.Generator().manual_seed(1))
    statistics = ClassStatistics.create_empty(128).add_features(features, labels)
    shrinkage = statistics.estimate_shrinkage()
    is_correct = linear(test_features, *statistics.solve_head(shrinkage)).argmax(1) == test_labels
    plain_logits = compute_lda_logits(features, labels, shrinkage, queries=test_features)
    is_small = torch.tensor(class_sizes)[test_labels] == 2
    gains = is_correct.float() - (plain_logits.argmax(1) == test_labels).float()
    assert gains[is_small].mean() > 0.3 and gains[~is_small].mean() > -0.05


def test_distant_classes_keep_their_means_if_the_scatter_has_more_terms_than_they_have_images():
    features, labels, _ = draw_isotropic_features([20, 3, 3, 200], separation=5, width=512)
    statistics = ClassStatistics.create_empty(512).add_features(features, labels).regroup_classes([[0], [1], [2]])
    assert statistics.compute_mean_factors(statistics.estimate_shrinkage()).min() > 0.98


@given(st.lists(st.integers(1, 9), min_size=1, max_size=5), st.sampled_from([0.0, 1e-4, 1.0, 1e4]), st.integers(0, 99))
def test_mean_factors_are_positive_and_grow_with_the_class_size(class_sizes, scale, seed):
    features, labels = make_features(sorted(class_sizes), seed)
    factors = fit_statistics(scale * features.float(), labels).compute_mean_factors(0.5)[:, 0]
    assert factors[0] > 0 and factors.diff().ge(0).all() and factors[-1] == 1


@settings(max_examples=30, derandomize=True, deadline=None)
@given(st.lists(st.integers(1, 9), min_size=1, max_size=5), st.integers(1, 12), st.integers(0, 99))
def test_statistics_do_not_depend_on_the_division_into_batches(class_sizes, batch_size, seed):
    features, labels = make_features(class_sizes, seed)
    statistics = ClassStatistics.create_empty(WIDTH).to("cpu", torch.float64)
    for batch in zip(features.split(batch_size), labels.split(batch_size), strict=True):
        statistics = statistics.add_features(*batch)
    means = torch.stack([features[labels == label].mean(0) for label in range(len(class_sizes))])
    residuals = features - means[labels]
    assert statistics.counts.tolist() == class_sizes
    torch.testing.assert_close((statistics.means, statistics.scatter), (means, residuals.T @ residuals))


def test_drift_correction_is_exact_under_a_linear_drift():
    features, labels = make_features((10, 10, 10))
    new_features, _ = make_features((15, 15), seed=1)
    drift = torch.eye(WIDTH) + torch.randn(WIDTH, WIDTH, generator=torch.Generator().manual_seed(2)).double() / 2
    corrected = fit_statistics(features, labels).apply_drift(fit_drift(new_features, new_features @ drift, ridge=0))
    torch.testing.assert_close(vars(corrected), vars(fit_statistics(features @ drift, labels)), atol=1e-5, rtol=1e-6)


def test_drift_equals_ridge_regression_of_the_change():
    before, after = make_features((2, 2))[0], make_features((2, 2), seed=1)[0]
    penalty = 0.5 * torch.linalg.eigvalsh(before.T @ before).mean().item()
    reference = Ridge(penalty, fit_intercept=False).fit(before, after - before)
    predictions = cross_val_predict(reference, before.numpy(), (after - before).numpy(), cv=LeaveOneOut())
    errors = after - before - torch.from_numpy(predictions)
    drift = fit_drift(before, after, 0.5)
    torch.testing.assert_close(drift.matrix, torch.eye(WIDTH) + torch.from_numpy(reference.coef_.T))
    torch.testing.assert_close(drift.error_covariance, errors.T @ errors / len(errors))


@given(st.lists(st.floats(0, 1e3), max_size=20))
def test_drift_error_equals_the_added_share_of_an_isotropic_variance(error_variances):
    identity = torch.eye(WIDTH)
    statistics = ClassStatistics(torch.tensor([4, 6]), torch.zeros(2, WIDTH), 10 * identity, torch.zeros(2))
    for variance in error_variances:
        statistics = statistics.apply_drift(Drift(identity, variance * identity))
    expected = sum(error_variances) / (1 + sum(error_variances))
    assert statistics.drift_errors.tolist() == pytest.approx([expected] * 2, abs=1e-5)


def test_new_images_reduce_a_drift_error_whether_they_are_added_or_merged():
    statistics = replace(fit_statistics(*make_features((10, 10))), drift_errors=torch.tensor([0.8, 0.4]).double())
    features, labels = make_features((30,), seed=1)
    added, separate = statistics.add_features(features, labels), statistics.add_features(features, labels + 2)
    assert added.drift_errors.tolist() == pytest.approx([0.2, 0.4])
    assert separate.drift_errors.tolist() == pytest.approx([0.8, 0.4, 0])
    torch.testing.assert_close(vars(separate.regroup_classes([[0, 2], [1]])), vars(added))
    assert separate.regroup_classes([[1], [2]]).drift_errors.tolist() == pytest.approx([0.4, 0])


def test_drift_offset_restores_the_mean_logit_of_old_classes_whose_means_have_an_error():
    features, labels, means = draw_isotropic_features([100] * 40, separation=0.15)
    generator = torch.Generator().manual_seed(1)
    test_features = means[labels] + torch.randn(features.shape, generator=generator)
    is_old = labels < 20
    old = ClassStatistics.create_empty(128).add_features(features[is_old], labels[is_old])
    old = old.apply_drift(Drift(torch.eye(128), torch.eye(128)))
    # The pooled variance will be 1.5, so this error lowers a logit by 128 * 0.03 / (2 * 1.5) = 1.28.
    old = replace(old, means=old.means + 0.03**0.5 * torch.randn(20, 128, generator=generator))
    statistics = old.add_features(features[~is_old], labels[~is_old])
    for variant, expected in [(replace(statistics, drift_errors=torch.zeros(40)), -1.28), (statistics, 0)]:
        logits = linear(test_features, *variant.solve_head(0.5))
        assert (logits[:, :20].mean() - logits[:, 20:].mean()).item() == pytest.approx(expected, abs=0.15)


def test_classes_of_one_image_give_the_nearest_neighbor_classifier():
    features, labels = make_features((1, 1, 1, 1))
    queries, _ = make_features((50,), seed=1)
    weight, bias = fit_statistics(features, labels).solve_head(0.1)
    assert (queries @ weight.T + bias).argmax(1).equal(labels[torch.cdist(queries, features).argmin(1)])


def test_constant_features_give_a_finite_head():
    weight, bias = fit_statistics(torch.zeros(4, WIDTH), torch.tensor([0, 0, 1, 1])).solve_head(0.1)
    assert not weight.any() and not bias.any()


@pytest.mark.parametrize("class_sizes", [(20, 20), (20, 3)])
def test_margins_equal_relative_mahalanobis_distances(class_sizes):
    features, labels = make_features(class_sizes)
    reference = LinearDiscriminantAnalysis(solver="lsqr", shrinkage=0.2).fit(features, labels)
    distances = cdist(features, reference.means_, "mahalanobis", VI=np.linalg.inv(reference.covariance_)) ** 2
    expected = (distances[:, 1] - distances[:, 0]) / distances.sum(1) * np.where(labels == 0, 1, -1)
    margins = compute_margins(fit_statistics(features, labels), 0.2, features, labels)
    torch.testing.assert_close(margins, torch.from_numpy(expected))
