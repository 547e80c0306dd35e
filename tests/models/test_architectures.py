import numpy as np
import pytest
import torch
import transformers as hf
from torch.nn.functional import cross_entropy
from transformers.models.auto.modeling_auto import MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING_NAMES

from hf_cflat import InputError
from hf_cflat.methods.der import ExpandingClassifier
from hf_cflat.models import PreprocessingConfig, load_classifier, load_saved_classifier
from hf_cflat.models.lora import apply_lora, find_lora_targets
from tests import tiny
from tests.models.architectures import CHECKPOINTS, save_checkpoint

CLASS_NAMES = ["a", "b", "c"]
IMAGES = [tiny.make_noisy_image(color, np.random.default_rng(0), (50, 70)) for color in [(200, 30, 90), (10, 200, 90)]]
REJECTIONS = {
    "dinat": "needs another package.*natten",
    "imagegpt": "color cluster ids",
    "pp_lcnet": "returns no logits",
    "shieldgemma2": "language model",
    "vit_mae": "does not classify images",
}


def load_with_classes(directory, **settings):
    model = load_classifier(str(directory), PreprocessingConfig(**settings))
    model.add_classes(CLASS_NAMES, torch.Generator(), random_head=True)
    return model


def test_sweep_covers_every_architecture():
    assert set(MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING_NAMES) <= {*CHECKPOINTS, *REJECTIONS}


@pytest.mark.parametrize("name", CHECKPOINTS)
def test_architecture_trains_and_agrees_with_pipeline(tmp_path, name):
    original = save_checkpoint(name, tmp_path / "checkpoint")
    model = load_with_classes(tmp_path / "checkpoint").eval()
    model.backbone.tune_for_cpu()
    pixel_values = model.preprocessing(IMAGES)
    if type(original) is type(model.backbone.network) and len(model.backbone.head_names) == 1:
        logits = original.get_submodule(model.backbone.head_names[0])(model.backbone(pixel_values))
        torch.testing.assert_close(logits, original(pixel_values).logits, atol=1e-4, rtol=1e-4)

    cross_entropy(model.train()(pixel_values).logits, torch.tensor([0, 1])).backward()
    first_matrix = next(
        weight for weight in model.backbone.parameters() if weight.ndim in (2, 4) and weight.requires_grad
    )
    assert first_matrix.grad.any() and first_matrix.grad.isfinite().all()
    torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    torch.optim.SGD(model.parameters(), 0.01).step()
    model.eval().save(tmp_path)

    expected = model(pixel_values[:1]).logits[0]
    classify = hf.pipeline("image-classification", str(tmp_path), device="cpu")
    assert type(classify.model).__module__.startswith("transformers.")
    scores = {row["label"]: row["score"] for row in classify(IMAGES[0], function_to_apply="none")}
    assert scores == pytest.approx(dict(zip(CLASS_NAMES, expected.tolist(), strict=True)), abs=1e-4, rel=1e-4)
    tiny.assert_same_weights(load_saved_classifier(str(tmp_path), [CLASS_NAMES]), model)


@pytest.mark.parametrize("name", ["mobilenet_v1", "efficientnet"])
def test_one_batch_does_not_replace_the_batch_norm_statistics(tmp_path, name):
    save_checkpoint(name, tmp_path)
    model = load_with_classes(tmp_path).train()
    first_norm = next(module for module in model.modules() if isinstance(module, torch.nn.BatchNorm2d))
    model(torch.zeros(2, 3, 32, 32))
    torch.testing.assert_close(first_norm.running_var, torch.full_like(first_norm.running_var, 0.9))


@pytest.mark.parametrize(("model_type", "reason"), REJECTIONS.items())
def test_unsupported_architecture_gets_a_one_line_reason(tmp_path, model_type, reason):
    hf.AutoConfig.for_model(model_type).save_pretrained(tmp_path)
    tiny.make_network().save_pretrained(tmp_path / "other")
    (tmp_path / "other/model.safetensors").rename(tmp_path / "model.safetensors")
    with pytest.raises(InputError, match=reason) as error:
        load_classifier(str(tmp_path), PreprocessingConfig())
    assert "\n" not in str(error.value)


@pytest.mark.parametrize("name", ["dinov3_vit", "dinov3_vit/plus", "dinov3_convnext"])
def test_converted_dinov3_keeps_its_features_and_transform(tmp_path, name):
    original = save_checkpoint(name, tmp_path)
    model = load_with_classes(tmp_path)
    pixel_values = hf.AutoImageProcessor.from_pretrained(tmp_path)(IMAGES, return_tensors="pt").pixel_values
    # DINOv3's processor resizes in floating point, and timm's in 8 bits.
    torch.testing.assert_close(model.preprocessing(IMAGES), pixel_values, atol=1.01 / 255 / 0.224, rtol=0)
    torch.testing.assert_close(model.backbone(pixel_values), original(pixel_values).pooler_output, atol=1e-4, rtol=0)


def test_dinov3_that_timm_cannot_reproduce_is_rejected(tmp_path):
    save_checkpoint("dinov3_vit", tmp_path, hidden_act="relu")
    with pytest.raises(InputError, match="no classifier reproduces"):
        load_with_classes(tmp_path)


@pytest.mark.parametrize("image_size", [24, 32, 48])
def test_converted_naflex_keeps_its_features_on_square_images(tmp_path, image_size):
    original = save_checkpoint("siglip2", tmp_path)
    model = load_with_classes(tmp_path, image_size=image_size)
    image = IMAGES[0].resize((image_size, image_size))
    processor = hf.AutoImageProcessor.from_pretrained(tmp_path, max_num_patches=(image_size // 8) ** 2)
    expected = original.vision_model(**processor(image, return_tensors="pt")).last_hidden_state.mean(1)
    torch.testing.assert_close(model.backbone(model.preprocessing([image])), expected, atol=1e-4, rtol=0)


def test_levit_with_method_specific_parts_reloads_its_attention_biases(tmp_path):
    def build(backbone, preprocessing):
        return ExpandingClassifier(backbone, preprocessing, None)

    save_checkpoint("levit/distilled", tmp_path / "checkpoint")
    model = load_classifier(str(tmp_path / "checkpoint"), PreprocessingConfig(), build)
    model.add_classes(CLASS_NAMES, torch.Generator(), random_head=True)
    model.save(tmp_path)
    pixel_values = model.preprocessing(IMAGES)
    reloaded = load_saved_classifier(str(tmp_path), [CLASS_NAMES], build)
    torch.testing.assert_close(reloaded(pixel_values).features, model(pixel_values).features, atol=0, rtol=0)


@pytest.mark.parametrize(
    "name", ["vit", "dinov2", "dinov3_vit", "swinv2", *(name for name in CHECKPOINTS if name.startswith("timm"))]
)
def test_every_lora_update_gets_a_gradient_and_is_merged(tmp_path, name):
    save_checkpoint(name, tmp_path)
    model = load_with_classes(tmp_path).eval()
    model.backbone.tune_for_cpu()
    pixel_values = model.preprocessing(IMAGES)
    original_logits, target_names = model(pixel_values).logits, find_lora_targets(model.backbone)
    with apply_lora(model.backbone, rank=2, seed=0):
        model(pixel_values).logits.square().sum().backward()
        updates = {target: model.backbone.get_submodule(target).lora_B["default"].weight for target in target_names}
        assert [target for target, update in updates.items() if update.grad is None or not update.grad.any()] == []
        for update in updates.values():
            update.data.normal_(std=0.3)
        adapted_logits = model(pixel_values).logits
    assert not torch.allclose(adapted_logits, original_logits, atol=1e-3)
    torch.testing.assert_close(model(pixel_values).logits, adapted_logits, atol=1e-4, rtol=1e-4)


def test_lora_under_cuda_autocast_merges_the_weight_and_equals_peft(tmp_path, monkeypatch):
    save_checkpoint("vit", tmp_path)
    model = load_with_classes(tmp_path).eval()
    pixel_values, calls = model.preprocessing(IMAGES), []

    def run_pass():
        calls.clear()
        logits = model(pixel_values).logits
        return logits, torch.autograd.grad(logits.sin().sum(), updates)

    with apply_lora(model.backbone, rank=2, seed=0):
        layers = [module for name, module in model.named_modules() if name.endswith(("A.default", "B.default"))]
        updates = [torch.nn.init.normal_(layer.weight, std=0.3) for layer in layers]
        for layer in layers:
            layer.register_forward_hook(lambda *_: calls.append(1))
        expected = run_pass()
        assert len(calls) == len(layers) > 0
        monkeypatch.setattr(torch, "is_autocast_enabled", lambda device_type=None: device_type == "cuda")
        torch.testing.assert_close(run_pass(), expected, atol=1e-5, rtol=1e-4)
        assert not calls
