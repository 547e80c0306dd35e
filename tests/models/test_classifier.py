import numpy as np
import pytest
import torch
import transformers as hf
from safetensors.torch import load_file, save_file
from torchvision import transforms

from hf_cflat import InputError
from hf_cflat.models import PreprocessingConfig, load_classifier, load_saved_classifier
from tests import tiny

IMAGE = tiny.make_noisy_image((120, 90, 150), np.random.default_rng(0), (50, 70))


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_backbone_returns_the_input_of_the_checkpoints_head(checkpoints, family):
    upstream = hf.AutoModelForImageClassification.from_pretrained(checkpoints[family])
    pixel_values = hf.AutoImageProcessor.from_pretrained(checkpoints[family])([IMAGE], return_tensors="pt").pixel_values
    model = load_classifier(checkpoints[family], PreprocessingConfig())
    model.backbone.tune_for_cpu()
    assert model.preprocessing([IMAGE]).equal(pixel_values)
    assert (model.backbone.transformer is None) == ("resnet" in family)
    logits = upstream.get_submodule(model.backbone.head_names[0])(model.backbone(pixel_values))
    torch.testing.assert_close(logits, upstream(pixel_values).logits)


def test_loaded_models_disable_hub_kernels(checkpoints, tmp_path):
    model = load_classifier(checkpoints["vit"], PreprocessingConfig())
    model.add_classes(["only"], torch.Generator())
    model.save(tmp_path)
    for classifier in (model, load_saved_classifier(str(tmp_path), [["only"]])):
        assert not classifier.train().backbone.network.use_kernels


def test_add_classes_keeps_the_heads_previous_rows(checkpoints):
    model = load_classifier(checkpoints["vit"], PreprocessingConfig())
    pixel_values = model.preprocessing([IMAGE])
    model.add_classes(["a", "b"], torch.Generator().manual_seed(0), random_head=True)
    model.head.bias.data += 1
    previous_logits = model(pixel_values).logits
    model.add_classes(["c"], torch.Generator().manual_seed(1))
    torch.testing.assert_close(model(pixel_values).logits[:, :2], previous_logits)
    assert model.class_names == ["a", "b", "c"] and model.head.out_features == 3


@pytest.mark.parametrize("family", tiny.FAMILIES)
@pytest.mark.parametrize("changes", [{}, {"test_crop_fraction": 0.75, "normalize_images": False}])
def test_changed_size_and_transform_are_saved(checkpoints, tmp_path, family, changes):
    model = load_classifier(checkpoints[family], PreprocessingConfig(image_size=48, **changes)).eval()
    model.add_classes(["only"], torch.Generator(), random_head=True)
    model.save(tmp_path)
    pixel_values = hf.AutoImageProcessor.from_pretrained(tmp_path)([IMAGE], return_tensors="pt").pixel_values
    assert pixel_values.shape == (1, 3, 48, 48) and pixel_values.equal(model.preprocessing([IMAGE]))
    upstream = hf.AutoModelForImageClassification.from_pretrained(tmp_path)
    assert upstream.config.id2label == {0: "only"}
    torch.testing.assert_close(upstream(pixel_values).logits, model(pixel_values).logits)
    tiny.assert_same_weights(load_saved_classifier(str(tmp_path), [["only"]]), model)


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_crop_fraction_gives_the_papers_test_transform(checkpoints, family):
    settings = PreprocessingConfig(test_crop_fraction=0.875, normalize_images=False)
    steps = [
        transforms.Resize(36, transforms.InterpolationMode.BICUBIC),
        transforms.CenterCrop(32),
        transforms.ToTensor(),
    ]
    square = IMAGE.crop((0, 0, 50, 50))
    actual = load_classifier(checkpoints[family], settings).preprocessing([square])[0]
    torch.testing.assert_close(actual, transforms.Compose(steps)(square), atol=1.01 / 255, rtol=0)


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_training_and_test_images_are_scaled_alike(checkpoints, family):
    preprocessing = load_classifier(checkpoints[family], PreprocessingConfig()).preprocessing
    uniform_image = IMAGE.resize((1, 1)).resize((32, 32))
    torch.testing.assert_close(
        preprocessing.scale(torch.tensor(np.array([uniform_image])).permute(0, 3, 1, 2)), preprocessing([uniform_image])
    )


def test_half_precision_checkpoints_are_trained_in_fp32(tmp_path):
    tiny.make_network("timm_vit").bfloat16().save_pretrained(tmp_path)
    assert {weight.dtype for weight in load_classifier(str(tmp_path), PreprocessingConfig()).parameters()} == {
        torch.float32
    }


def test_headless_checkpoint_loads_and_incomplete_one_is_rejected(tmp_path):
    tiny.save_checkpoint("vit", tmp_path)
    tiny.make_network().vit.save_pretrained(tmp_path)
    tiny.assert_same_weights(
        load_classifier(str(tmp_path), PreprocessingConfig()).backbone.network.vit, tiny.make_network().vit
    )
    weights = load_file(tmp_path / "model.safetensors")
    del weights["layernorm.weight"]
    save_file(weights, tmp_path / "model.safetensors")
    with pytest.raises(InputError, match=r"no weights for vit\.layernorm\.weight"):
        load_classifier(str(tmp_path), PreprocessingConfig())


@pytest.mark.parametrize("family", ["vit", "dinov2", "timm_vit"])
def test_image_size_must_be_a_multiple_of_the_patch_size(checkpoints, family):
    with pytest.raises(InputError, match=r"image_size=30 .* Use 32"):
        load_classifier(checkpoints[family], PreprocessingConfig(image_size=30))
