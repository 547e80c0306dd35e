"""EWC's Fisher information and penalty, against closed forms."""

from copy import deepcopy

import pytest
import torch
from scipy.linalg import hadamard
from torch.nn.functional import cross_entropy

from hf_cflat import ContinualLearner
from hf_cflat.methods.ewc import sum_squared_scores
from tests import tiny
from tests.methods.setups import create_method, finish_task, make_task, preprocess
from tests.models import architectures


def test_a_model_that_caches_in_eval_mode_gives_each_image_its_own_gradient(tmp_path):
    architectures.save_checkpoint("levit", tmp_path)
    model = create_method("ewc", str(tmp_path)).model.eval()
    model.add_classes(["a", "b"], torch.Generator().manual_seed(0), random_head=True)
    sample = (torch.randn(1, 3, 64, 64), torch.tensor([1, -1]))
    once, twice = sum_squared_scores(model, [sample]), sum_squared_scores(model, [sample] * 2)
    torch.testing.assert_close(twice, {name: 2 * values for name, values in once.items()})
    assert any(values.any() for name, values in once.items() if name.endswith("attention_biases"))


def test_the_fisher_information_of_a_softmax_head_equals_its_closed_form(checkpoints):
    model = create_method("ewc", checkpoints["vit"]).model.eval()
    model.add_classes(list("abcd"), torch.Generator().manual_seed(0), random_head=True)
    images = torch.randn(2, 1, 3, 32, 32)
    # The columns of a Hadamard matrix are orthogonal, so the mean over its rows is the exact expectation.
    sums = sum_squared_scores(model, [(image, signs) for image in images for signs in torch.tensor(hadamard(4))])
    features, logits, _ = model(images[:, 0])
    variances = logits.softmax(1) * (1 - logits.softmax(1))
    torch.testing.assert_close(sums["head.bias"] / 4, variances.sum(0))
    torch.testing.assert_close(sums["head.weight"] / 4, variances.T @ features.square())

    name, weight = next(model.backbone.named_parameters("backbone"))
    expected = sum(
        probability * torch.autograd.grad(probability.log(), weight, retain_graph=True)[0].square()
        for probability in logits.softmax(1).flatten()
    )
    torch.testing.assert_close(sums[name] / 4, expected, rtol=1e-4, atol=1e-5)


def test_the_penalty_uses_the_mean_of_the_tasks_bounded_fisher_information(checkpoints, color_dataset):
    method = create_method("ewc", checkpoints["vit"], penalty_weight=7, max_fisher=0.2, fisher_samples=6)
    model, estimates = method.model, []
    for index in (0, 1):
        method.begin_task(make_task(color_dataset, index), torch.Generator().manual_seed(index))
        finish_task(method)
        images = preprocess(model, method.task.train)[method.sample_rows, None]
        estimates.append(sum_squared_scores(model, zip(images, method.signs, strict=True))["head.weight"] / 6)
    assert estimates[0].min() < 0.2 < estimates[0].max()
    first, second = (estimate.clamp(max=0.2) for estimate in estimates)
    torch.testing.assert_close(method.fisher["head.weight"], (torch.cat([first, 0 * first]) + second) / 2)

    fisher, previous = deepcopy(method.fisher), deepcopy(model.state_dict())
    method.begin_task(make_task(color_dataset, 2), torch.Generator())
    penalty = 0
    for name, weight in model.named_parameters():
        weight.data += 0.1 * torch.randn_like(weight)
        penalty += (fisher[name] * (weight[: len(previous[name])] - previous[name]) ** 2).sum() / 2
    output, labels = model(images[:, 0], []), torch.tensor([4, 5] * 3)
    expected = cross_entropy(output.logits[:, 4:], labels - 4) + 7 * penalty
    torch.testing.assert_close(method.loss(output, {"labels": labels}), expected)


@pytest.mark.parametrize(
    ("method", "option", "weight", "protected_task"),
    [("ewc", "penalty_weight", 1e4, 0), ("lwf", "distillation_weight", 30, 2)],
)
def test_the_regularizer_keeps_the_old_probabilities_closer(
    make_config, scaled_init_vit_path, color_dataset, tmp_path, method, option, weight, protected_task
):
    """EWC protects them on the old images, whose Fisher information it has, and LwF on the new images."""
    settings = {"model_name_or_path": scaled_init_vit_path, "rule": "none", "num_tasks": 1, "num_train_epochs": 3}
    learner = ContinualLearner(make_config(method=method, **settings))
    learner.train(tiny.filter_by_labels(color_dataset, [0, 1, 2, 3]))
    pixel_values = preprocess(learner.model, make_task(color_dataset, protected_task).train)
    new_data = tiny.filter_by_labels(color_dataset, [4, 5])
    expected, changes = learner.model(pixel_values).logits.softmax(1), []
    for value in (0, weight):
        learner = ContinualLearner.from_pretrained(tmp_path / "run/task-0", use_cpu=True, disable_tqdm=True)
        learner.learn(new_data, output_dir=str(tmp_path / str(value)), method_options={option: value})
        changes.append((learner.model(pixel_values).logits[:, :4].softmax(1) - expected).norm())
    assert changes[1] < changes[0] / 2
