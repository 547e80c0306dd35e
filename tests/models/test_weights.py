import shutil

import pytest
import torch
import transformers as hf
from safetensors.torch import load_file

from hf_cflat import InputError
from hf_cflat.models import load_saved_classifier
from hf_cflat.serialization import write_tensors
from tests import tiny
from tests.models.stored_models import ARCHIVE_DIRECTORY, MODELS, TASKS, get_factory, make_model, make_pixel_values


@pytest.mark.parametrize(
    "archive_name", ["format-2-transformers-5.27", "format-3-transformers-5.17", "format-3-transformers-5.27"]
)
def test_models_saved_by_other_releases_predict_the_same(tmp_path, archive_name):
    shutil.unpack_archive(ARCHIVE_DIRECTORY / f"{archive_name}.tar.xz", tmp_path, filter="data")
    expected = load_file(tmp_path / "logits.safetensors")
    models = {name: load_saved_classifier(str(tmp_path / name), TASKS, get_factory(name)) for name in MODELS}
    logits = {name: model(make_pixel_values()).logits for name, model in models.items()}
    torch.testing.assert_close(logits, expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("name", ["der-dinov2-giant", "memo-dinov2", "memo-resnet", "memo-timm"])
def test_backbones_are_stored_under_the_names_of_save_pretrained(tmp_path, name):
    model = make_model(name, tmp_path / "checkpoint")
    model.save(tmp_path)
    stored = load_file(tmp_path / "model.safetensors")
    assert {key for key in stored if "/" not in key} == {"head.weight", "head.bias"}

    network = hf.AutoModelForImageClassification.from_pretrained(tmp_path / "checkpoint")
    type(network)(network.config).save_pretrained(tmp_path / "expected")
    expected = {key.removeprefix("timm_model.") for key in load_file(tmp_path / "expected/model.safetensors")}
    expected = {key for key in expected if not key.startswith(("classifier.", "head."))}
    for modules in (("backbone", "branch"), ("backbone", "finished.0")):
        assert {key.partition("/")[2] for key in stored if key.partition("/")[0] in modules} == expected

    reloaded = load_saved_classifier(str(tmp_path), TASKS, get_factory(name))
    tiny.assert_same_weights(reloaded, model)
    reloaded.save(tmp_path / "expected")
    assert (tmp_path / "expected/model.safetensors").read_bytes() == (tmp_path / "model.safetensors").read_bytes()


@pytest.mark.parametrize("prefix", ["backbone/", "branch/", "finished.0/", "head."])
def test_missing_weight_is_rejected(tmp_path, prefix):
    make_model("memo-dinov2", tmp_path / "checkpoint").save(tmp_path)
    stored = {key: weight.clone() for key, weight in load_file(tmp_path / "model.safetensors").items()}
    del stored[max(key for key in stored if key.startswith(prefix))]
    write_tensors(tmp_path / "model.safetensors", stored)
    with pytest.raises(InputError, match="do not fit its settings"):
        load_saved_classifier(str(tmp_path), TASKS, get_factory("memo-dinov2"))
