import numpy as np
import pytest
import torch
from PIL import Image
from transformers import pipeline

from hf_cflat import ContinualLearner, InputError
from hf_cflat.continual.prediction import classify_images
from hf_cflat.data.image_conversion import convert_to_rgb


def test_predict_converts_paths_and_pil_images_alike(make_config, color_dataset, tmp_path):
    learner = ContinualLearner(make_config(num_tasks=1, max_steps=2))
    learner.train(color_dataset)
    mask = np.tri(20, 24, dtype=np.uint8)
    images = {
        "drawing.png": Image.fromarray(np.dstack([0 * mask, 255 * mask])),
        "16-bit.tif": Image.fromarray(999 + 50 * mask.astype(np.uint16)),
        "float.tif": Image.fromarray(np.where(mask, -0.5, np.nan).astype(np.float32)),
    }
    paths = [tmp_path / name for name in images]
    for path in paths:
        images[path.name].save(path)

    expected = learner.predict(paths)
    assert len({prediction["score"] for prediction in expected}) == len(paths)
    assert learner.predict(map(Image.open, paths)) == learner.predict(images.values()) == expected
    classifier = pipeline("image-classification", str(tmp_path / "run/task-0"), device="cpu", dtype=torch.float32)
    for path, prediction in zip(paths, expected, strict=True):
        assert classifier(convert_to_rgb(Image.open(path)))[0] == pytest.approx(
            {"label": prediction["label"], "score": prediction["score"]}, abs=1e-5
        )

    paths[0].write_bytes(paths[0].read_bytes()[:-30])
    for invalid in (paths[0], Image.open(paths[0]), tmp_path / "missing.png", mask):
        with pytest.raises(InputError, match=r"^Cannot read .*\. Give an image file or a PIL image\.\Z"):
            learner.predict([invalid])


def test_next_batch_is_read_between_the_forward_pass_and_the_predictions(make_config, color_dataset):
    learner = ContinualLearner(make_config(num_tasks=1, max_steps=2))
    learner.train(color_dataset)
    images, events = [Image.new("RGB", (20, 20), (60 * index, 0, 0)) for index in range(5)], []

    def read_images():
        for image in images:
            events.append("read")
            yield image

    expected = [learner.predict(image)[0]["label"] for image in images]
    learner.model.register_forward_hook(lambda *_: events.append("forward"))
    for prediction in classify_images(learner.model, read_images(), batch_size=2):
        events.append(prediction["label"])
    assert events == [
        *("read", "read", "forward", "read", "read", *expected[:2]),
        *("forward", "read", *expected[2:4]),
        *("forward", expected[4]),
    ]


def test_error_from_the_images_follows_the_predictions_of_earlier_batches(checkpoints):
    def read_images():
        yield from [Image.new("RGB", (20, 20))] * 3
        raise InputError("Cannot list z.")

    predictions = classify_images(ContinualLearner.from_pretrained(checkpoints["vit"]).model, read_images(), 2)
    assert next(predictions)["label"] == next(predictions)["label"]
    with pytest.raises(InputError, match="Cannot list z"):
        next(predictions)
