"""Each fast path against the library's own forward, in values and gradients."""

import copy

import peft
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from timm.layers import Attention
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

from hf_cflat import CFlatTurboConfig, CFlatTurboTrainer
from hf_cflat.vit import ViTFastPath, use_fast_linears
from hf_cflat.vit.attention import compute_attention
from hf_cflat.vit.linear import FastLinear
from tests import tiny

BATCH = {
    "pixel_values": torch.randn(4, 3, tiny.SIZE, tiny.SIZE, generator=torch.Generator().manual_seed(0)),
    "labels": torch.tensor([0, 1, 2, 0]),
}


def compute_with_gradients(output, *inputs):
    return output, torch.autograd.grad(output.sin().sum(), inputs)


@given(st.integers(1, 3), st.integers(0, 3), st.integers(1, 3), st.booleans(), st.booleans())
def test_row_attention_equals_full_attention(head_count, first_row, row_count, has_bias, is_timm):
    if is_timm:
        attention = Attention(4 * head_count, head_count, qkv_bias=has_bias)
    else:
        config = {"hidden_size": 4 * head_count, "num_attention_heads": head_count, "qkv_bias": has_bias}
        attention = tiny.make_network(**config).vit.layers[0].attention
    torch.manual_seed(0)
    tokens, rows = (
        torch.randn(2, 7, 4 * head_count, dtype=torch.float64, requires_grad=True),
        slice(first_row, first_row + row_count),
    )
    inputs = tokens, *map(nn.init.normal_, attention.double().parameters())
    expected = attention(tokens) if is_timm else attention(tokens)[0]
    torch.testing.assert_close(
        compute_with_gradients(compute_attention(attention, tokens, rows), *inputs),
        compute_with_gradients(expected[:, rows], *inputs),
    )


def test_row_attention_applies_dropout():
    torch.manual_seed(0)
    attention, tokens = Attention(4, 1, qkv_bias=True, attn_drop=0.5), torch.randn(1, 5, 4).expand(20_000, 5, 4)
    actual, expected = compute_attention(attention, tokens, slice(0, 1)), attention(tokens)[:, :1]
    torch.testing.assert_close(torch.std_mean(actual, 0), torch.std_mean(expected, 0), atol=0.01, rtol=0)
    assert actual.std(0).min() > 0.03


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs oneDNN")
@pytest.mark.parametrize("shape", [(3,), (200,), (4, 50)])
@pytest.mark.parametrize("has_bias", [True, False])
def test_fast_linear_equals_linear(shape, has_bias):
    torch.manual_seed(0)
    layer, inputs = FastLinear(130, 140, has_bias), torch.randn(*shape, 130, requires_grad=True)
    actual = compute_with_gradients(layer(inputs), inputs, *layer.parameters())
    expected = compute_with_gradients(nn.Linear.forward(layer, inputs), inputs, *layer.parameters())
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-4)


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs oneDNN")
@pytest.mark.parametrize(
    ("cpu", "instructions", "expected"),
    [("AMD EPYC", "AVX512", FastLinear), ("AMD EPYC", "AVX2", nn.Linear), ("Intel Xeon", "AVX512", nn.Linear)],
)
def test_fast_linear_is_used_only_on_amd_with_avx512(monkeypatch, cpu, instructions, expected):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"cpu_name": cpu}, raising=False)
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: instructions)
    network = nn.Sequential(nn.Linear(130, 140), nn.Linear(140, 3))
    use_fast_linears(network)
    assert [type(layer) for layer in network] == [expected, nn.Linear]


def count_flops(network):
    with FlopCounterMode(display=False) as counter:
        network(**BATCH)
    return counter.get_total_flops()


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_fast_path_gives_the_same_gradients_and_restores_the_model(family):
    network = tiny.make_network(family)
    original = copy.deepcopy(network)
    with ViTFastPath(network, is_bf16=True).apply(BATCH):
        network(**BATCH).loss.backward()
    original(**BATCH).loss.backward()
    torch.testing.assert_close([w.grad for w in network.parameters()], [w.grad for w in original.parameters()])
    assert [vars(module).keys() for module in network.modules()] == [
        vars(module).keys() for module in original.modules()
    ]
    assert network(**BATCH).logits.equal(original(**BATCH).logits) and network.training


def has_fewer_flops(network, batch=BATCH):
    with ViTFastPath(network, is_bf16=False).apply(batch):
        patched_flops = count_flops(network)
    return patched_flops < count_flops(network)


@pytest.mark.parametrize("family", ["vit", "timm_vit"])
def test_last_block_skips_rows_only_if_nothing_else_can_read_them(family):
    network = tiny.make_network(family)
    assert has_fewer_flops(network)
    assert not has_fewer_flops(network, BATCH | {"output_hidden_states": True})
    with next(network.children()).register_forward_hook(lambda *_: None):
        assert not has_fewer_flops(network)
    network.__class__ = type("CustomForImageClassification", (type(network),), {"__module__": __name__})
    assert not has_fewer_flops(network)


def make_timm_variant(**changes):
    return tiny.make_network("timm_vit", model_args=tiny.make_network("timm_vit").config.model_args | changes)


def test_vit_with_average_pooling_is_not_patched_even_with_a_zero_head():
    network = make_timm_variant(global_pool="avg")
    nn.init.zeros_(network.timm_model.head.weight)
    assert not has_fewer_flops(network)


@pytest.mark.parametrize("variant", [{"qk_norm": True}, {"scale_attn_norm": True}])
def test_modules_hidden_by_a_small_layer_scale_get_gradients(variant):
    network = make_timm_variant(init_values=1e-6, **variant)
    with ViTFastPath(network, is_bf16=False).apply(BATCH):
        network(**BATCH).loss.backward()
    assert all(weight.grad is not None for weight in network.parameters())


def test_block_with_a_zero_initialized_adapter_is_not_patched():
    network = tiny.make_network()
    network.vit.layers[-1].adapter = nn.Parameter(torch.zeros(16))
    assert not has_fewer_flops(network)


def compute_custom_loss(outputs, labels, num_items_in_batch):
    return nn.functional.cross_entropy(outputs.logits, labels)


@pytest.mark.parametrize("with_lora", [False, True])
@pytest.mark.parametrize("checkpointing", [False, True])
def test_trainer_uses_fast_path_unless_disabled_or_the_loss_is_custom(tmp_path, caplog, with_lora, checkpointing):
    caplog.set_level("INFO", "hf_cflat")

    def run_trainer(compute_loss_func=None, **settings):
        caplog.clear()
        model = tiny.make_network()
        if with_lora:
            lora_config = peft.LoraConfig(target_modules=["v_proj"], modules_to_save=["classifier"])
            model = peft.get_peft_model(model, lora_config)
        settings |= {"optim": "sgd", "learning_rate": 0.1, "max_steps": 2, "activation_checkpointing": checkpointing}
        args = CFlatTurboConfig(str(tmp_path), rule="sam", plain_steps=0, use_cpu=True, save_strategy="no", **settings)
        trainer = CFlatTurboTrainer(
            model, args, train_dataset=tiny.make_examples(), compute_loss_func=compute_loss_func
        )
        with FlopCounterMode(display=False) as counter:
            trainer.train()
        return model, counter.get_total_flops(), caplog.text.count("vit_fast_path=False")

    fast_model, fast_flops, log_count = run_trainer()
    assert log_count == 1
    for options in ({"compute_loss_func": compute_custom_loss}, {"vit_fast_path": False}):
        model, flops, log_count = run_trainer(**options)
        tiny.assert_same_weights(fast_model, model, 1e-6)
        assert fast_flops < 0.95 * flops and log_count == 0
