"""The serving code in docs/tutorial.md."""

import re
from pathlib import Path

import pytest

from hf_cflat import ContinualLearner

PAGE = Path(__file__).parents[2] / "docs/tutorial.md"


@pytest.mark.parametrize("family", ["vit", "timm_resnet"])
def test_exports_give_the_probabilities_of_predict(make_config, color_dataset, tmp_path, monkeypatch, family):
    monkeypatch.chdir(tmp_path)
    learner = ContinualLearner(make_config(family, method="damped_lda", method_options={"train_backbone": False}))
    learner.train(color_dataset)
    color_dataset["test"][0]["picture"].save("photo.jpg")
    variables = {}
    exec("".join(re.findall(r"```python\n(.*?)```", PAGE.read_text(), re.DOTALL)), variables)

    (prediction,) = learner.predict("photo.jpg", top_k=6)
    scores = {entry["label"]: entry["score"] for entry in prediction["top_k"]}
    expected = pytest.approx([scores[name] for name in learner.model.class_names], rel=0.02, abs=1e-30)
    assert variables["exported_probabilities"][0].tolist() == expected
    assert variables["onnx_probabilities"][0].tolist() == expected and variables["label"] == prediction["label"]
