import pytest
import torch
import transformers as hf
from PIL import Image

from hf_cflat import ContinualLearner
from hf_cflat.models import PreprocessingConfig, load_classifier
from hf_cflat.models.scratch import ARCHITECTURES, create_resnet
from tests import tiny


@pytest.mark.parametrize(
    ("name", "size", "weight_count", "feature_map_shape"),
    [
        # The usual counts with a ten-class head are 464,154, 11,173,962 and 21,282,122; torchvision's is 11,689,512.
        ("resnet32", 32, 464_154 - 650, (64, 8, 8)),
        ("resnet18", 32, 11_173_962 - 5130, (512, 4, 4)),
        ("resnet34", 32, 21_282_122 - 5130, (512, 4, 4)),
        ("resnet18", 224, 11_689_512 - 513_000, (512, 7, 7)),
    ],
)
def test_networks_have_their_published_shapes(name, size, weight_count, feature_map_shape):
    backbone = load_classifier(f"scratch:{name}", PreprocessingConfig(size)).backbone
    assert sum(weight.numel() for weight in backbone.parameters()) == weight_count
    assert backbone.network.resnet(torch.zeros(1, 3, size, size)).last_hidden_state.shape[1:] == feature_map_shape
    for weight in backbone.parameters():
        if weight.ndim == 4:
            assert weight.std().item() == pytest.approx((2 / weight[:, 0].numel()) ** 0.5, rel=0.15)


@pytest.mark.parametrize("method", ["wa", "der", "memo"])
def test_resnet_learns_from_scratch_and_reloads(make_config, color_dataset, tmp_path, monkeypatch, method):
    monkeypatch.setitem(ARCHITECTURES["scratch:resnet32"], "depths", [1, 1, 1])  # One block a stage, for speed.
    settings = {"model_name_or_path": "scratch:resnet32", "image_size": 8, "num_tasks": 2, "num_train_epochs": 8}
    learner = ContinualLearner(make_config(method=method, learning_rate=None, memory_size=72, **settings))
    assert learner.train(color_dataset)["last_accuracy"] >= 80
    pixel_values = torch.randn(2, 3, 8, 8)
    reloaded = ContinualLearner.from_pretrained(tmp_path / "run/task-1", use_cpu=True)
    assert reloaded.model(pixel_values).logits.equal(learner.model(pixel_values).logits)


def test_network_returns_the_cross_entropy_of_labels():
    network, _ = create_resnet("scratch:resnet32", 8, seed=0)
    labels = torch.tensor([1, 0])
    output = network(torch.randn(2, 3, 8, 8), labels=labels)
    torch.testing.assert_close(output.loss, torch.nn.functional.cross_entropy(output.logits, labels))


def save_resnet(name, image_size, directory):
    """Save a ResNet with two classes, and return its probability of the first for a red image."""
    model = load_classifier(name, PreprocessingConfig(image_size))
    model.add_classes(["a", "b"], torch.Generator(), random_head=True)
    model.head.weight.data *= 0.1
    model.save(directory)
    return model(model.preprocessing([Image.new("RGB", (9, 9), "red")])).logits.softmax(1)[0, 0].item()


def test_resnet_with_the_imagenet_stem_loads_without_this_package(tmp_path):
    expected = save_resnet("scratch:resnet18", 72, tmp_path)
    classify = hf.pipeline("image-classification", str(tmp_path), device="cpu")
    assert type(classify.model) is hf.ResNetForImageClassification
    scores = {row["label"]: row["score"] for row in classify(Image.new("RGB", (9, 9), "red"))}
    assert scores["a"] == pytest.approx(expected, abs=1e-5)


def test_resnet_with_the_small_stem_loads_in_a_new_process_after_importing_this_package(tmp_path):
    expected = save_resnet("scratch:resnet32", 8, tmp_path)
    program = """
import json, sys
import hf_cflat
from PIL import Image
from transformers import pipeline
print(json.dumps(pipeline("image-classification", sys.argv[1], device="cpu")(Image.new("RGB", (9, 9), "red"))))
"""
    scores = {row["label"]: row["score"] for row in tiny.run_python(program, tmp_path)}
    assert scores["a"] == pytest.approx(expected, abs=1e-5)
