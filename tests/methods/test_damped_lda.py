"""The task hooks of `damped_lda`. Unit tests replace training by a direct change of the weights."""

from copy import deepcopy

import numpy as np
import pytest
import torch

from hf_cflat import ContinualLearner
from hf_cflat.data import LabeledImages, Task
from hf_cflat.methods import METHODS, MethodConfig, damped_lda, task_sample
from hf_cflat.methods.damped_lda import is_improvement
from hf_cflat.methods.task_sample import TaskSample
from hf_cflat.models import PreprocessingConfig, load_classifier
from tests import tiny
from tests.methods.setups import compute_lda_logits

PIXELS = torch.randn(250, 3, tiny.SIZE, tiny.SIZE, generator=torch.Generator().manual_seed(0))


def make_method(checkpoint, augmentation_shift=0, **options):
    """Return a method whose encoder reads each image's bytes as a row index of `PIXELS`."""
    config = MethodConfig("damped_lda", options)
    method = METHODS["damped_lda"](load_classifier(checkpoint, PreprocessingConfig(), config.build), config)

    @torch.no_grad()
    def encode(images, is_augmented=False):
        rows = [entry["bytes"][0] for entry in images.table["image"]]
        pixels = PIXELS[rows] + torch.from_numpy(images.labels)[:, None, None, None] / 4
        return method.model.eval().backbone(pixels + is_augmented * augmentation_shift)

    method.encode = encode
    return method


def begin_task(method, labels, first_row=0):
    images = LabeledImages.from_encoded([bytes([first_row + row]) for row in range(len(labels))], labels)
    known_count = len(method.model.class_names)
    names = [str(label) for label in sorted(set(labels)) if label >= known_count]
    known_labels = tuple(label for label in sorted(set(labels)) if label < known_count)
    task = Task(len(method.model.task_sizes), known_count, names, images, images, known_labels)
    method.begin_task(task, torch.Generator().manual_seed(0))
    return images


@torch.no_grad()
def learn_task(method, labels, first_row=0, weight_change=0.0):
    images = begin_task(method, labels, first_row)
    for weight in method.model.backbone.parameters():
        weight.add_(weight_change)
    method.end_task(method.encode)
    return images


def flatten_weights(module):
    return torch.nn.utils.parameters_to_vector(module.parameters()).detach()


@pytest.fixture
def accept_updates(monkeypatch):
    monkeypatch.setattr(damped_lda, "is_improvement", lambda *margins: True)


def assert_head_equals_scikit_learn(method, images):
    features = method.encode(images)
    shrinkage = method.statistics.estimate_shrinkage()
    expected = compute_lda_logits(features, images.labels, shrinkage, method.statistics.compute_mean_factors(shrinkage))
    logits = method.model.head(features) * method.head_fit.calibration.temperature
    torch.testing.assert_close(logits.softmax(1), expected.softmax(1), atol=2e-3, rtol=0)


def test_frozen_backbone_gives_the_head_of_all_images_at_once(scaled_init_vit_path, monkeypatch):
    monkeypatch.setattr(task_sample, "MAX_SAMPLE_SIZE", 10)  # Most images are then outside the sample.
    method = make_method(scaled_init_vit_path, train_backbone=False)
    images = learn_task(method, [0, 1] * 20)
    for first_row, labels in [(40, [2] * 15), (60, [3]), (70, [1, 4, 4] * 10), (100, [0, 3] * 8)]:
        images += learn_task(method, labels, first_row)
    assert_head_equals_scikit_learn(method, images)


@pytest.mark.usefixtures("accept_updates")
def test_head_fits_old_classes_after_a_linear_drift(checkpoints, monkeypatch):
    monkeypatch.setattr(damped_lda, "DRIFT_RIDGE", 1e-7)
    method = make_method(checkpoints["vit"], max_drift=1e6)
    images = learn_task(method, [0, 1] * 20)
    images += begin_task(method, [2, 3] * 40, 40)
    with torch.no_grad():
        method.model.backbone.network.vit.layernorm.weight.mul_(torch.linspace(-2, 5, method.model.backbone.width))
    method.end_task(method.encode)
    assert_head_equals_scikit_learn(method, images)


@pytest.mark.usefixtures("accept_updates")
def test_trained_task_takes_its_means_and_its_drift_from_augmented_views_too(checkpoints, monkeypatch):
    monkeypatch.setattr(damped_lda, "DRIFT_RIDGE", 1e-6)
    method = make_method(checkpoints["vit"], augmentation_shift=PIXELS[0], max_drift=1e6, update_fraction=1)
    images = learn_task(method, [0, 1] * 10)
    begin_task(method, [0, 1] * 10)
    with torch.no_grad():
        method.model.backbone.network.vit.layernorm.weight.mul_(torch.linspace(-2, 5, method.model.backbone.width))
    method.end_task(method.encode)
    image_means = (method.encode(images) + 4 * method.encode(images, is_augmented=True)) / 5
    torch.testing.assert_close(method.statistics.means, image_means.view(10, 2, -1).mean(0), atol=1e-2, rtol=0)


@pytest.mark.usefixtures("accept_updates")
def test_augmented_views_do_not_change_the_calibration(checkpoints):
    calibrations = []
    for augmentation_shift in (0, PIXELS[0]):
        learn_task(method := make_method(checkpoints["vit"], augmentation_shift), [0, 1] * 4)
        calibrations.append(vars(method.head_fit.calibration))
    torch.testing.assert_close(*calibrations)


@pytest.mark.usefixtures("accept_updates")
@pytest.mark.parametrize("family", ["dinov2", "timm_resnet"])
def test_tasks_after_the_first_apply_a_fraction_of_their_update(checkpoints, family):
    method = make_method(checkpoints[family], update_fraction=0.25, max_drift=1e6)
    initial = flatten_weights(method.model.backbone)
    learn_task(method, [0, 1] * 5, weight_change=0.01)
    learn_task(method, [2, 3] * 5, weight_change=0.04)
    torch.testing.assert_close(flatten_weights(method.model.backbone), initial + 0.02)


@pytest.mark.usefixtures("accept_updates")
@pytest.mark.parametrize(
    ("old_class_count", "labels", "expected"),
    [(8, [8, 9], 0.4), (18, [18, 19], 0.2), (38, [38, 39], 0.1), (40, [0, 1], 0.1), (40, list(range(40)), 0.4)],
)
def test_update_is_proportional_to_a_small_share_of_the_classes(checkpoints, old_class_count, labels, expected):
    method = make_method(checkpoints["vit"], max_drift=1e6)
    learn_task(method, list(range(old_class_count)) * 3)
    initial = flatten_weights(method.model.backbone)
    learn_task(method, labels * 3, first_row=120, weight_change=0.01)
    torch.testing.assert_close(flatten_weights(method.model.backbone), initial + 0.01 * expected)


@pytest.mark.parametrize(
    ("old_class_count", "options", "is_trained"),
    [(198, {}, True), (199, {}, False), (199, {"full_update_share": 0.1}, True)],
)
def test_task_with_under_one_percent_of_the_classes_does_not_train(
    checkpoints, caplog, old_class_count, options, is_trained
):
    learn_task(method := make_method(checkpoints["vit"], **options), list(range(old_class_count)))
    with caplog.at_level("INFO", "hf_cflat"):
        begin_task(method, [old_class_count, old_class_count + 1] * 5, first_row=200)
    assert (method.training_images() is not None) == is_trained
    assert ("only 2 of 201 classes" in caplog.text) != is_trained


@pytest.mark.usefixtures("accept_updates")
def test_only_classes_that_precede_an_update_get_a_drift_error(checkpoints):
    learn_task(method := make_method(checkpoints["vit"]), [0, 1] * 10)
    for labels in ([2, 3] * 10, [4, 5] * 10):
        begin_task(method, labels, first_row=10 * labels[0])
        with torch.no_grad():
            method.model.backbone.network.vit.embeddings.patch_embeddings.projection.weight.mul_(1.5)
        method.end_task(method.encode)
    first_error, second_error, last_error = method.statistics.drift_errors[::2]
    assert 1 > first_error > second_error > last_error == 0


@pytest.mark.usefixtures("accept_updates")
@pytest.mark.parametrize(("other_class_count", "max_drift"), [(0, 0.5), (38, 2.0)])
def test_large_update_is_shortened_to_the_drift_limit(checkpoints, other_class_count, max_drift):
    method = make_method(checkpoints["vit"], max_drift=max_drift)
    images = learn_task(method, [0, 1] * 20)
    for label in range(2, 2 + other_class_count):
        learn_task(method, [label])
    before = method.encode(images).view(20, 2, -1)
    begin_task(method, [0, 1] * 20, first_row=40)
    torch.nn.init.constant_(method.model.backbone.network.vit.layernorm.bias, 10)
    method.end_task(method.encode)
    distance = (method.encode(images).view_as(before) - before).norm(dim=2).mean()
    assert 0.25 < distance / before.var(0).sum(1).mean().sqrt() < 0.55


@pytest.mark.parametrize("weight_value", [0.0, torch.nan])
def test_harmful_update_leaves_the_result_of_a_frozen_backbone(scaled_init_vit_path, weight_value):
    method = make_method(scaled_init_vit_path, augmentation_shift=0.1, update_fraction=1, max_drift=1e6)
    frozen = make_method(scaled_init_vit_path, train_backbone=False)
    for labels in ([0, 1] * 20, [2, 3] * 20):
        learn_task(frozen, labels)
        begin_task(method, labels)
        torch.nn.init.constant_(method.model.backbone.network.vit.layernorm.weight, weight_value)
        method.end_task(method.encode)
    tiny.assert_same_weights(method.model, frozen.model)


@pytest.mark.parametrize(
    ("margins", "expected"),
    [([0.2] * 8, True), ([0.1] * 8, False), ([0.9] * 7 + [-0.1], True), ([0.9] * 6 + [-0.1] * 2, False)],
)
def test_update_needs_larger_margins_and_no_significant_loss_of_accuracy(margins, expected):
    assert is_improvement(torch.full((8,), 0.1), torch.tensor(margins)) is expected


@pytest.mark.parametrize("labels", [[0] * 20, [0, 1], [0, 0, 1, 1]])
def test_task_without_two_classes_or_a_validation_image_does_not_train(checkpoints, labels):
    begin_task(method := make_method(checkpoints["vit"]), labels)
    assert method.training_images() is None


@pytest.mark.parametrize(("class_size", "expected"), [(5, 15), (100, 9)])
def test_smaller_task_gets_more_epochs(checkpoints, class_size, expected):
    begin_task(method := make_method(checkpoints["vit"]), [0, 1] * class_size)
    assert method.get_training_defaults()["num_train_epochs"] == expected


@pytest.mark.usefixtures("accept_updates")
def test_state_grows_by_one_feature_vector_per_class(checkpoints, tmp_path):
    method, sizes = make_method(checkpoints["vit"]), []
    for labels in ([0, 1] * 3, [0, 1] * 100, list(range(2, 52)) * 3):
        learn_task(method, labels)
        method.save(tmp_path)
        sizes.append(sum(path.stat().st_size for path in tmp_path.iterdir()))
    assert sizes[1] == sizes[0]
    assert sizes[2] - sizes[1] == pytest.approx(50 * (4 * method.model.backbone.width + 12), abs=16)


def test_statistics_are_equal_after_a_reload(checkpoints, tmp_path):
    learn_task(method := make_method(checkpoints["vit"]), [0, 1, 1] * 3)
    method.statistics.drift_errors[0] = 0.5
    method.save(tmp_path)
    (reloaded := make_method(checkpoints["vit"])).load(tmp_path)
    torch.testing.assert_close(vars(reloaded.statistics), vars(method.statistics), atol=0, rtol=0)


def test_sample_is_stratified_and_bounded():
    labels = np.random.default_rng(0).permutation(np.repeat([3, 4, 7, 8, 9], [1, 2, 3, 45, 50_000]))
    sample = TaskSample.draw(labels, torch.Generator().manual_seed(0))
    assert np.bincount(labels[sample.is_validation], minlength=10)[[3, 4, 7, 8, 9]].tolist() == [0, 0, 1, 4, 200]
    assert np.bincount(labels[sample.is_sampled])[[3, 4, 7, 8, 9]].tolist() == [1, 2, 3, 45, 2200]
    assert sample.is_sampled[sample.is_validation].all()


def test_batch_norm_statistics_train_only_if_they_are_initial(checkpoints):
    method = make_method(checkpoints["resnet"])
    for expected_to_change in (True, False):
        trial = make_method(checkpoints["resnet"])
        trial.model.load_state_dict(method.model.state_dict())
        begin_task(trial, [0, 1] * 3)
        before = deepcopy(trial.model.backbone)
        trial.model.train()(PIXELS[:4], [])
        is_equal = all(map(torch.equal, before.buffers(), trial.model.backbone.buffers()))
        assert is_equal != expected_to_change
        method.model.backbone.load_state_dict(trial.model.backbone.state_dict())


@pytest.mark.parametrize(("family", "lora_rank"), [("timm_resnet", None), ("vit", 2)])
def test_turbo_trains_the_backbone(make_config, checkpoints, color_dataset, family, lora_rank):
    args = make_config(family, method="damped_lda", num_tasks=2, lora_rank=lora_rank)
    results = (learner := ContinualLearner(args)).train(color_dataset)
    assert results["last_accuracy"] >= 90
    assert all(task["passes"] > task["steps"] for task in results["tasks"])
    initial = load_classifier(checkpoints[family], PreprocessingConfig())
    assert not flatten_weights(learner.model.backbone).equal(flatten_weights(initial.backbone))


def test_first_and_later_tasks_have_the_same_default_learning_rate(make_config, color_dataset):
    args = make_config(method="damped_lda", num_tasks=2, learning_rate=None)
    first, second = ContinualLearner(args).train(color_dataset)["tasks"]
    assert second["learning_rate"] == pytest.approx(first["learning_rate"], rel=0.05)
