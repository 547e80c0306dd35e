"""The embeddings as matrix products, against the libraries' own, in values and gradients."""

from copy import deepcopy

import pytest
import torch
from torch import nn
from torch.profiler import ProfilerActivity, profile

from hf_cflat import CFlatTurboConfig, CFlatTurboTrainer, ContinualLearner
from hf_cflat.patching import apply_patches
from hf_cflat.vit import get_embedding_patches
from tests import tiny

SLOW_OPERATORS = {"aten::convolution_backward", "aten::upsample_bicubic2d_backward"}
GPU_SETTINGS = {"use_cpu": False, "optim": "sgd", "learning_rate": 0.01, "max_steps": 4, "trigger_threshold": -99}


def record_slow_operators(function):
    with profile(activities=[ProfilerActivity.CPU]) as recording:
        result = function()
    return result, SLOW_OPERATORS & {event.name for event in recording.events()}


@pytest.mark.oldest
@pytest.mark.parametrize(
    ("family", "sizes"),
    [("vit", [(32, 32)]), ("timm_vit", [(32, 32)]), ("dinov2", [(32, 32), (16, 16), (56, 24), (24, 56), (21, 35)])],
)
def test_the_patches_change_no_logit_and_no_gradient(family, sizes):
    network = tiny.make_network(family)
    weights = [weight for name, weight in network.named_parameters() if "mask_token" not in name]
    patches = get_embedding_patches(network)
    for size in 2 * sizes:
        for weight in weights:
            nn.init.normal_(weight, std=0.3)
        pixel_values = torch.randn(3, 3, *size)

        def run_pass(pixel_values=pixel_values):
            logits = network(pixel_values).logits
            return logits, torch.autograd.grad(logits.sin().sum(), weights)

        expected, expected_operators = record_slow_operators(run_pass)
        with apply_patches(patches):
            actual, operators = record_slow_operators(run_pass)
        torch.testing.assert_close(actual, expected, atol=1e-5, rtol=1e-4)
        assert expected_operators and not operators


def test_a_patched_model_trains_after_inference_mode_and_its_copy_changes_dtype():
    network, pixel_values = tiny.make_network("dinov2"), torch.randn(1, 3, 16, 16)
    with apply_patches(get_embedding_patches(network)):
        with torch.inference_mode():
            expected = network(pixel_values).logits
        network(pixel_values).logits.sum().backward()
        actual = deepcopy(network).double()(pixel_values.double()).logits
    assert network.dinov2.embeddings.position_embeddings.grad.any()
    torch.testing.assert_close(actual.float(), expected)


@pytest.mark.parametrize("options", [{"stride": 2}, {"padding": 1}, {"dilation": 2}, {"groups": 2}], ids=str)
def test_another_convolution_is_not_patched(options):
    assert get_embedding_patches(nn.Conv2d(4, 4, 4, 4))
    assert not get_embedding_patches(nn.Conv2d(4, 4, 4, **{"stride": 4} | options))


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("interface", ["trainer", "learner"])
def test_both_trainers_apply_the_patches_on_a_gpu(make_config, color_dataset, tmp_path, monkeypatch, interface):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)

    def train(is_fast):
        settings = GPU_SETTINGS | {"vit_fast_path": is_fast}
        if interface == "learner":
            learner = ContinualLearner(make_config("dinov2", str(is_fast), image_size=16, num_tasks=1, **settings))
            learner.train(color_dataset)
            return learner.model
        args = CFlatTurboConfig(str(tmp_path), save_strategy="no", **settings)
        trainer = CFlatTurboTrainer(
            tiny.make_network("dinov2", image_size=48), args, train_dataset=tiny.make_examples()
        )
        trainer.train()
        return trainer.model

    expected, expected_operators = record_slow_operators(lambda: train(False))
    actual, operators = record_slow_operators(lambda: train(True))
    assert expected_operators == SLOW_OPERATORS and not operators
    tiny.assert_same_weights(actual, expected, 1e-5)
