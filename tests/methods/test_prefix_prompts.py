"""DualPrompt and CODA-Prompt, against torch's own attention module and against loops over their formulas."""

import pytest
import torch
from torch import nn

from hf_cflat import InputError, compat
from hf_cflat.data import Task
from hf_cflat.models import PreprocessingConfig, load_classifier
from tests import tiny
from tests.methods.setups import begin_second_task, create_method

PIXEL_VALUES = torch.randn(3, 3, tiny.SIZE, tiny.SIZE, generator=torch.Generator().manual_seed(0))


def attend_with_prefix(attention, tokens, prefix):
    """Concatenate the projected keys and values, and let `nn.MultiheadAttention` attend with identity projections."""
    if hasattr(attention, "qkv"):
        (queries, keys, values), project = attention.qkv(tokens).chunk(3, 2), attention.proj
    else:
        attention = compat.flatten_attention(attention)
        queries, keys, values = (layer(tokens) for layer in (attention.q_proj, attention.k_proj, attention.v_proj))
        project = attention.o_proj
    width = tokens.shape[2]
    reference = nn.MultiheadAttention(width, width // attention.head_dim, bias=False, batch_first=True)
    reference.load_state_dict({"in_proj_weight": torch.eye(width).repeat(3, 1), "out_proj.weight": torch.eye(width)})
    return project(reference(queries, torch.cat([prefix[:, 0], keys], 1), torch.cat([prefix[:, 1], values], 1))[0])


def run_network_with_prefixes(model, prefixes):
    """The features from the network's own forward, in which hooks replace the output of the first attentions."""

    def attach_prefix(block, prefix):
        def replace_output(attention, inputs, output):
            attended = attend_with_prefix(attention, inputs[0], prefix.expand(len(inputs[0]), -1, -1, -1))
            return (attended, *output[1:]) if isinstance(output, tuple) else attended

        return block.get_submodule(transformer.layout.attention).register_forward_hook(replace_output)

    transformer = model.backbone.transformer
    hooks = list(map(attach_prefix, transformer.blocks, prefixes))
    features = model.backbone.network(PIXEL_VALUES).logits
    for hook in hooks:
        hook.remove()
    return features


def run_training_forward(model):
    return model(PIXEL_VALUES, model.precompute_batch_features(PIXEL_VALUES))


@pytest.mark.oldest
@pytest.mark.parametrize("family", ["vit", "dinov2", "timm_vit"])
def test_prefixes_equal_concatenated_keys_and_values(checkpoints, family):
    model = load_classifier(checkpoints[family], PreprocessingConfig()).eval()
    transformer = model.backbone.transformer
    prefixes = [5 * torch.randn(size, 2, 4, transformer.token_width) for size in (1, 3)]
    features = transformer.compute_features(transformer.embed(PIXEL_VALUES), prefixes=prefixes)
    torch.testing.assert_close(features, run_network_with_prefixes(model, prefixes))
    assert (features - model.backbone(PIXEL_VALUES)).abs().max() > 0.01


def test_dualprompt_trains_the_tasks_expert_and_predicts_with_the_nearest_key(scaled_init_vit_path):
    method = begin_second_task("dualprompt", scaled_init_vit_path)
    model, general = method.model.eval(), method.model.general_prompt
    assert model.expert_prompt.equal(model.finished_prompts[0])
    queries = model.backbone.network(PIXEL_VALUES).logits
    model.expert_prompt.data.neg_()
    model.finished_keys[0], model.key.data = queries[0], queries[1].clone()
    by_expert = [
        run_network_with_prefixes(model, [general, expert])
        for expert in (model.finished_prompts[0], model.expert_prompt)
    ]
    assert not torch.allclose(*by_expert, atol=0.01)
    torch.testing.assert_close(model(PIXEL_VALUES).features[:2], torch.stack([by_expert[0][0], by_expert[1][1]]))

    output = run_training_forward(model)
    torch.testing.assert_close(output.features, by_expert[1])
    expected = -output.logits[:, 2:].log_softmax(1)[:, 1] - 0.1 * torch.cosine_similarity(queries, model.key[None])
    torch.testing.assert_close(method.loss(output, {"labels": torch.tensor([3, 3, 3])}), expected.mean())


@pytest.mark.parametrize("name", ["dualprompt", "coda_prompt"])
def test_a_step_changes_every_trainable_prompt_and_no_finished_one(scaled_init_vit_path, name):
    method = begin_second_task(name, scaled_init_vit_path)
    model = method.model
    before = {key: tensor.clone() for key, tensor in model.state_dict().items() if not key.startswith("backbone")}
    method.loss(run_training_forward(model), {"labels": torch.tensor([2, 3, 3])}).backward()
    torch.optim.SGD(model.parameters(), 1).step()
    is_unchanged = {key: model.state_dict()[key].equal(tensor) for key, tensor in before.items()}
    assert is_unchanged == {key: "finished" in key for key in before} and any(is_unchanged.values())


def test_coda_prompt_weights_its_components_by_the_attended_query(scaled_init_vit_path):
    method = begin_second_task("coda_prompt", scaled_init_vit_path, orthogonality_weight=0.1)
    model = method.model.eval()
    for vectors in (model.prompts, model.keys, model.attention_vectors):
        vectors.latest.data.normal_(std=0.5)
    queries, prefixes, penalty = model.backbone.network(PIXEL_VALUES).logits, [], 0
    for prompts, keys, attention_vectors in zip(model.prompts(), model.keys(), model.attention_vectors(), strict=True):
        prompt = sum(
            torch.cosine_similarity(queries * attention_vector, key[None])[:, None, None] * component.view(8, 32)
            for component, key, attention_vector in zip(prompts, keys, attention_vectors, strict=True)
        )
        prefixes.append(torch.stack([prompt[:, :4], prompt[:, 4:]], 1))
        penalty += sum(((rows @ rows.T - torch.eye(20)) ** 2).mean() for rows in (prompts, keys, attention_vectors))
    output = run_training_forward(model)
    torch.testing.assert_close(output.features, run_network_with_prefixes(model, prefixes))
    torch.testing.assert_close(model(PIXEL_VALUES).features, output.features)
    expected = -output.logits[:, 2:].log_softmax(1)[:, 1].mean() + 0.1 * penalty
    torch.testing.assert_close(method.loss(output, {"labels": torch.tensor([3, 3, 3])}), expected)


def test_new_components_are_orthonormal_and_orthogonal_to_as_many_trained_ones_as_fit(checkpoints):
    method = begin_second_task("coda_prompt", checkpoints["vit"])
    model = method.model
    for vectors in (model.prompts, model.keys):
        vectors.latest.data.normal_()
    trained_keys = model.keys().clone()
    method.begin_task(Task(2, 4, ["e", "f"], None, None), torch.Generator().manual_seed(2))
    assert model.keys.finished.equal(trained_keys)
    # A key has 16 dimensions, of which the 10 new keys leave 6.
    for vectors, orthogonal_count in ((model.prompts, 20), (model.keys, 6)):
        products = vectors.latest @ vectors()[:, -10 - orthogonal_count :].mT
        expected = nn.functional.pad(torch.eye(10), (orthogonal_count, 0)).expand_as(products)
        torch.testing.assert_close(products, expected)


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("dualprompt", {"expert_blocks": 2}, r"general_blocks \+ expert_blocks=3 exceeds the model's 2 blocks"),
        ("coda_prompt", {"prompted_blocks": 3}, "prompted_blocks=3 exceeds the model's 2 blocks"),
        ("coda_prompt", {"components_per_task": 17}, "components_per_task=17 exceeds the model's 16 features"),
    ],
)
def test_prompts_that_do_not_fit_the_model_are_rejected(checkpoints, name, options, message):
    with pytest.raises(InputError, match=message):
        create_method(name, checkpoints["vit"], **options)


def test_attention_with_its_own_normalization_is_rejected(tmp_path):
    model_args = {"img_size": tiny.SIZE, "patch_size": 8, "embed_dim": 18, "depth": 2, "qk_norm": True}
    with pytest.raises(InputError, match="dualprompt needs plain attention"):
        create_method("dualprompt", tiny.save_checkpoint("timm_vit", tmp_path, model_args=model_args))
