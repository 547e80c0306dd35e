"""The head's temperature, the unknown score, the label review and the extension, on Gaussian features."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics import log_loss
from torch.nn.functional import linear

from hf_cflat.methods.calibration import TEMPERATURES, Calibration, UnknownDetector
from hf_cflat.methods.class_statistics import ClassStatistics
from hf_cflat.methods.extension import Extension
from hf_cflat.methods.label_review import review_labels
from hf_cflat.methods.lda_state import HeadFit
from hf_cflat.methods.mahalanobis import MahalanobisMetric

WIDTH = 96


def draw_features(classes, count, separation=0.3, seed=0):
    """Each class has a fixed mean and the same anisotropic covariance."""
    means = 1 + separation * torch.randn(64, WIDTH, generator=torch.Generator().manual_seed(0))
    labels = torch.tensor(list(classes)).repeat(count)
    noise = torch.randn(len(labels), WIDTH, generator=torch.Generator().manual_seed(seed + 1))
    return means[labels] + noise * torch.linspace(0.3, 1.5, WIDTH), labels


def compute_statistics(features, labels):
    return ClassStatistics.create_empty(features.shape[1]).to("cpu", features.dtype).add_features(features, labels)


@given(st.lists(st.integers(2, 5), min_size=1, max_size=4), st.integers(1, 6), st.integers(0, 99))
def test_held_out_distances_equal_a_refit_without_each_image(class_sizes, width, seed):
    labels = np.repeat(range(len(class_sizes)), class_sizes)
    features, queries = np.random.default_rng(seed).normal(size=(2, len(labels), width))
    statistics = compute_statistics(torch.from_numpy(features), torch.from_numpy(labels))
    factors, center = np.linspace(0.5, 1, len(class_sizes))[:, None], statistics.means.mean(0).numpy()
    covariance = 0.1 * statistics.scatter + torch.eye(width)
    metric = MahalanobisMetric(statistics.means, covariance, 0.1, torch.from_numpy(factors))
    actual = metric.compute_held_out_distances(
        torch.from_numpy(features), torch.from_numpy(labels), statistics.counts, torch.from_numpy(queries)
    )
    for row, query in enumerate(queries):
        rest, rest_labels = np.delete(features, row, 0), np.delete(labels, row)
        means = np.stack([rest[rest_labels == label].mean(0) for label in range(len(class_sizes))])
        residuals = rest - means[rest_labels]
        precision = np.linalg.inv(0.1 * residuals.T @ residuals + np.eye(width))
        offsets = query - center - factors * (means - center)
        np.testing.assert_allclose(actual[row], (offsets @ precision * offsets).sum(1), atol=1e-8)


def test_metric_of_unequal_classes_gives_the_heads_probabilities():
    features, labels = draw_features([0, 0, 0, 0, 1, 2], 2)
    statistics = compute_statistics(features.double(), labels)
    queries = draw_features(range(3), 5, seed=1)[0].double()
    distances = MahalanobisMetric.from_statistics(statistics, 0.5).compute_distances(queries)
    expected = linear(queries, *statistics.solve_head(0.5)).log_softmax(1)
    torch.testing.assert_close((distances / -2).log_softmax(1), expected)


@given(st.lists(st.integers(0, 2), min_size=2, max_size=6), st.integers(0, 99))
def test_merged_statistics_equal_those_of_the_merged_labels(targets, seed):
    new_labels = torch.tensor(targets).unique(return_inverse=True)[1]
    features, labels = draw_features(range(len(targets)), 4, seed=seed)
    features, labels = features[1:].double(), labels[1:]
    groups = [(new_labels == label).nonzero()[:, 0].tolist() for label in new_labels.unique()]
    merged = compute_statistics(features, labels).regroup_classes(groups)
    torch.testing.assert_close(vars(merged), vars(compute_statistics(features, new_labels[labels])))


def test_temperature_is_near_the_best_one_for_new_images():
    features, labels = draw_features(range(10), 12, separation=0.2)
    statistics = compute_statistics(features, labels)
    test_features, test_labels = draw_features(range(10), 300, separation=0.2, seed=1)

    def compute_loss(head, temperature=1):
        return log_loss(test_labels, (linear(test_features, *head).double() / temperature).softmax(1))

    plain_head = statistics.solve_head(statistics.estimate_shrinkage())
    best_loss = min(compute_loss(plain_head, temperature) for temperature in TEMPERATURES[:32])
    head = HeadFit(Calibration.fit(statistics, features, labels)).solve_head(plain_head, statistics)
    assert compute_loss(head) < 1.03 * best_loss < 0.9 * compute_loss(plain_head)


def test_one_easy_class_does_not_undo_the_temperature_of_the_others():
    features, labels = draw_features(range(10), 12, separation=0.2)
    previous = Calibration.fit(statistics := compute_statistics(features, labels), features, labels)
    features, labels = draw_features([10], 12, separation=3)
    statistics = statistics.add_features(features, labels)
    assert Calibration.fit(statistics, features, labels).temperature == 1
    assert Calibration.fit(statistics, features, labels, previous=previous).temperature == previous.temperature > 1.5


def test_classes_of_one_image_have_no_calibration():
    features, labels = draw_features(range(3), 1)
    assert Calibration.fit(compute_statistics(features, labels), features, labels) is None


def test_detector_flags_few_known_images_and_most_others_also_after_a_removal():
    features, labels = draw_features(range(10), 30, separation=0.7)
    calibration = Calibration.fit(statistics := compute_statistics(features, labels), features, labels)
    for remaining in (statistics, statistics.regroup_classes([[0], [1]])):
        known, unknown = (
            UnknownDetector(remaining, calibration).compute_scores(draw_features(classes, 500, 0.7, seed=1)[0]) > 0.95
            for classes in ([0, 1], [20, 21])
        )
        assert 0.02 < known.float().mean() < 0.08 and unknown.float().mean() > 0.85


def test_review_finds_exactly_the_changed_labels():
    statistics = compute_statistics(*(old := draw_features(range(4), 30, separation=0.7)))
    features, true_labels = draw_features(range(3, 7), 30, separation=0.7, seed=1)
    labels = true_labels.clone()
    labels[[0, 13, 50]] = torch.tensor([4, 6, 3])
    review = review_labels(statistics, Calibration.fit(statistics, *old), None, features, labels)
    assert sorted(review.find_suspect_rows()) == [0, 13, 50] and review.predictions.equal(true_labels)


def extend_classifier(tasks, separation, reference_count=0, shift=0):
    """Add tasks to 20 classes. Return the share of unchanged old predictions, and each new class's accuracy.

    `shift` is the scale of an offset that all images share, as those of one source do.
    """
    offset = shift * torch.randn(WIDTH, generator=torch.Generator().manual_seed(9))

    def draw(classes, count, seed):
        features, labels = draw_features(classes, count, separation, seed)
        return features + offset, labels

    head = tuple(tensor / 7 for tensor in compute_statistics(*draw(range(20), 50, 0)).solve_head(0.5))
    statistics, extension = ClassStatistics.create_empty(WIDTH, 20), Extension()
    reference = draw(range(20), reference_count, 2)[0] if reference_count else None
    for classes in tasks:
        features, labels = draw(classes, 20, classes[0])
        statistics = statistics.add_features(features, labels)
        extension = extension.fit(head, statistics, features, labels, reference)
    extended_head = extension.solve_head(head, statistics, [20, *map(len, tasks)])
    old_features = draw(range(20), 50, 1)[0]
    is_unchanged = linear(old_features, *extended_head).argmax(1) == linear(old_features, *head).argmax(1)
    features, labels = draw(range(20, len(statistics.counts)), 200, 1)
    return is_unchanged.float().mean(), (linear(features, *extended_head).argmax(1) == labels).view(
        200, -1
    ).float().mean(0)


@pytest.mark.parametrize(
    ("separation", "reference_count", "min_accuracy"),
    [(1.0, 0, 0.9), (1.0, 10, 0.9), (0.3, 10, 0.4)],  # Overlapping classes must give way to the reference images.
)
def test_extension_keeps_the_old_predictions_and_learns_new_classes(separation, reference_count, min_accuracy):
    tasks = [[20, 21], [22]] if reference_count else [[20, 21], [22, 23]]
    unchanged_share, accuracies = extend_classifier(tasks, separation, reference_count)
    assert unchanged_share >= 0.95 and accuracies.mean() > min_accuracy


@pytest.mark.parametrize("tasks", [[[20, 21, 22, 23, 24]], [[20, 21], [22]]])
def test_extension_without_reference_keeps_the_old_predictions_of_the_same_source(tasks):
    unchanged_share, accuracies = extend_classifier(tasks, separation=0.4, shift=1)
    assert unchanged_share >= 0.95 and accuracies.mean() > 0.1


def test_threshold_of_a_task_of_one_class_does_not_apply_to_earlier_classes():
    assert extend_classifier([[20, 21], [22]], separation=1.0)[1][:2].min() >= 0.9


def test_review_finds_a_large_batch_under_the_label_of_another_known_class():
    statistics = compute_statistics(*(old := draw_features(range(4), 20, separation=0.7)))
    features, labels = draw_features([1], 200, separation=0.7, seed=1)
    review = review_labels(statistics, Calibration.fit(statistics, *old), None, features, labels + 1)
    assert len(review.find_suspect_rows()) > 190 and review.predictions.equal(labels)
