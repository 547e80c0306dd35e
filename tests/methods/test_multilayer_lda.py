"""The features of `multilayer_lda`, and what it inherits from the default method."""

from concurrent.futures import ThreadPoolExecutor
from unittest.mock import patch

import pytest
import torch
import transformers as hf
from torch import nn
from torch.nn.functional import rms_norm

from hf_cflat import ContinualLearner, InputError
from hf_cflat.methods import multilayer_lda
from hf_cflat.models import Backbone
from tests import tiny
from tests.methods.setups import create_method
from tests.models import architectures

PIXELS = torch.randn(4, 3, tiny.SIZE, tiny.SIZE, generator=torch.Generator().manual_seed(0))


def load_model(checkpoint, **options):
    model = create_method("multilayer_lda", checkpoint, **options).model
    model.add_classes(["a", "b"], torch.Generator().manual_seed(0), random_head=True)
    return model.requires_grad_(False)


def concatenate_normalized(layer_features):
    return torch.cat([rms_norm(features, features.shape[1:], eps=1e-20) for features in layer_features], 1)


@pytest.mark.parametrize(("inner_layers", "block_indices"), [(1, [1]), (4, [0, 1])])
def test_vit_inner_features_are_the_attention_outputs_of_the_cls_token(checkpoints, inner_layers, block_indices):
    network = hf.ViTModel.from_pretrained(checkpoints["vit"], attn_implementation="eager", add_pooling_layer=False)
    output = network(PIXELS, output_hidden_states=True, output_attentions=True)
    layer_features = [output.last_hidden_state[:, 0]]
    for index in block_indices:
        block = network.layers[index]
        values = block.attention.v_proj(block.layernorm_before(output.hidden_states[index])).unflatten(2, (2, -1))
        layer_features.append(torch.einsum("bhn,bnhd->bhd", output.attentions[index][:, :, 0], values).flatten(1))
    features = load_model(checkpoints["vit"], inner_layers=inner_layers)(PIXELS).features
    torch.testing.assert_close(features, concatenate_normalized(layer_features), atol=1e-4, rtol=0)


def test_resnet_inner_features_are_the_mean_inputs_of_the_last_spatial_convolutions(checkpoints):
    resnet = hf.AutoModelForImageClassification.from_pretrained(checkpoints["timm_resnet"]).timm_model
    *_, third_stage, last_stage = resnet.forward_intermediates(PIXELS, intermediates_only=True)
    block = resnet.layer4[0]
    feature_maps = [last_stage, third_stage, block.act1(block.bn1(block.conv1(third_stage)))]
    features = load_model(checkpoints["timm_resnet"], inner_layers=2)(PIXELS).features
    torch.testing.assert_close(
        features, concatenate_normalized(feature_map.mean((2, 3)) for feature_map in feature_maps), atol=1e-4, rtol=0
    )


def test_a_concurrent_call_does_not_change_the_features(checkpoints):
    model = load_model(checkpoints["timm_vit"])
    expected, concurrent_calls = model(PIXELS).features, []

    def call_from_another_thread(*_):
        handle.remove()
        concurrent_calls.append(executor.submit(model, PIXELS.flip(0)).result())

    handle = model.backbone.transformer.final_norm.register_forward_pre_hook(call_from_another_thread)
    with ThreadPoolExecutor() as executor:
        assert model(PIXELS).features.equal(expected)
    torch.testing.assert_close(concurrent_calls[0].features, expected.flip(0))


@pytest.mark.parametrize("family", ["dinov2", "resnet"])
def test_an_exported_program_gives_the_same_logits(checkpoints, family):
    model = load_model(checkpoints[family])
    program = torch.export.export(model, (PIXELS,), strict=False)
    torch.testing.assert_close(program.module()(PIXELS.flip(0)).logits, model(PIXELS.flip(0)).logits)


@pytest.mark.parametrize("name", ["swin", "clip", "dinov3_vit", "convnext"])
def test_other_families_add_features_that_do_not_depend_on_the_batch(tmp_path, name):
    architectures.save_checkpoint(name, tmp_path)
    model = load_model(str(tmp_path)).eval()
    pixels = torch.randn(3, 3, model.preprocessing.size, model.preprocessing.size)
    features = model(pixels).features
    assert features.shape[1] > model.backbone.width
    torch.testing.assert_close(
        features, torch.cat([model(image[None]).features for image in pixels]), atol=1e-4, rtol=0
    )


def test_a_convolutional_attention_projection_gives_one_feature_per_channel(tmp_path):
    model_args = {"img_size": 64, "embed_dim": (8, 16, 24), "depth": (1, 1, 1), "num_heads": (1, 1, 1)}
    pretrained_cfg = {"input_size": [3, 64, 64], "mean": [0.5] * 3, "std": [0.25] * 3}
    tiny.save_checkpoint(
        "timm_vit", tmp_path, architecture="efficientvit_m0", model_args=model_args, pretrained_cfg=pretrained_cfg
    )
    assert load_model(str(tmp_path)).feature_width == 24 + 8 + 16 + 24


@pytest.mark.parametrize("family", ["vit", "timm_vit"])
def test_features_do_not_depend_on_the_block_by_block_path(checkpoints, family):
    expected = load_model(checkpoints[family])(PIXELS).features
    with patch.object(Backbone, "probe"):
        model = load_model(checkpoints[family])
    assert model.backbone.transformer is None
    torch.testing.assert_close(model(PIXELS).features, expected, atol=1e-4, rtol=0)


def test_loading_under_autocast_keeps_the_block_by_block_path(checkpoints):
    with torch.autocast("cpu"):
        assert load_model(checkpoints["timm_vit"]).backbone.transformer is not None


def test_a_network_without_attention_or_spatial_convolutions_is_rejected(tmp_path):
    architectures.save_checkpoint("poolformer", tmp_path)
    with pytest.raises(InputError, match="no attention layer or convolution"):
        load_model(str(tmp_path))


def test_too_many_features_are_rejected(checkpoints, monkeypatch):
    monkeypatch.setattr(multilayer_lda, "MAX_FEATURE_WIDTH", 32)
    assert load_model(checkpoints["vit"], inner_layers=1).feature_width == 32
    with pytest.raises(InputError, match="inner_layers=2 gives 48 features"):
        load_model(checkpoints["vit"], inner_layers=2)


def test_the_head_separates_classes_that_the_final_features_do_not(
    make_config, scaled_init_vit_path, color_dataset, tmp_path
):
    network = hf.AutoModelForImageClassification.from_pretrained(scaled_init_vit_path)
    nn.init.zeros_(network.vit.layernorm.weight)
    network.save_pretrained(checkpoint := tmp_path / "constant")
    hf.AutoImageProcessor.from_pretrained(scaled_init_vit_path).save_pretrained(checkpoint)
    settings = {"model_name_or_path": str(checkpoint), "method_options": {"train_backbone": False}}
    default, multilayer = (
        ContinualLearner(make_config(output_name=method, method=method, **settings)).train(color_dataset)
        for method in ("damped_lda", "multilayer_lda")
    )
    assert default["last_accuracy"] < 20 and multilayer["last_accuracy"] >= 90


@pytest.mark.parametrize(("family", "lora_rank"), [("timm_resnet", None), ("vit", 2)])
def test_a_task_reloads_with_equal_predictions_and_only_with_its_own_layers(
    make_config, color_dataset, family, lora_rank
):
    learner = ContinualLearner(make_config(family, method="multilayer_lda", num_tasks=2, lora_rank=lora_rank))
    results = learner.train(color_dataset)
    assert results["last_accuracy"] >= 90 and all(task["passes"] > task["steps"] for task in results["tasks"])
    image = color_dataset["test"][0]["picture"]
    (expected,) = learner.predict(image)
    assert expected["unknown_score"] is not None
    reloaded = ContinualLearner.from_pretrained(f"{learner.args.output_dir}/task-1", use_cpu=True)
    assert reloaded.predict(image)[0] == pytest.approx(expected, abs=1e-4)
    with pytest.raises(InputError, match="Omit any method_options"):
        ContinualLearner.from_pretrained(f"{learner.args.output_dir}/task-1", method_options={"inner_layers": 1})
