import pytest

from hf_cflat import InputError
from hf_cflat.formats.migrations import match_weight_names

BLOCK = "backbone.network.dinov2.encoder.layer.0"
NAMES_IN_5_17 = [f"{BLOCK}.attention.attention.key.lora_A.default.weight", f"{BLOCK}.attention.output.dense.bias"]
NAMES_IN_5_27 = [f"{BLOCK}.attention.k_proj.lora_A.default.weight", f"{BLOCK}.attention.o_proj.bias"]


@pytest.mark.parametrize("prefix", ["", "g_vs.", "g_vf.", "lean."])
@pytest.mark.parametrize("stored_names", [NAMES_IN_5_17, NAMES_IN_5_27])
@pytest.mark.parametrize("model_names", [NAMES_IN_5_17, NAMES_IN_5_27])
def test_checkpoint_names_match_the_installed_release(prefix, stored_names, model_names):
    stored = {prefix + name: index for index, name in enumerate(stored_names)}
    expected = {prefix + name: index for index, name in enumerate(model_names)}
    assert match_weight_names(stored | {"counts.steps": 7}, model_names) == expected | {"counts.steps": 7}


@pytest.mark.parametrize(
    ("stored_layer", "model_layer", "release"),
    [("gate_proj", "weights_in", "5.18 or later"), ("weights_in", "gate_proj", "5.17")],
)
def test_checkpoint_with_differently_divided_weights_is_rejected(stored_layer, model_layer, release):
    with pytest.raises(InputError, match=f"as transformers {release} does"):
        match_weight_names({f"{BLOCK}.mlp.{stored_layer}.bias": 0}, [f"{BLOCK}.mlp.{model_layer}.bias"])
