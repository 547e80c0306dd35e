"""Method-specific behavior, against formulas, unmodified models and scikit-learn."""

import math
from itertools import pairwise
from unittest.mock import patch

import numpy as np
import pytest
import torch
import transformers as hf
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file
from sklearn.linear_model import Ridge
from torch.nn.functional import normalize

from hf_cflat import ContinualLearner
from hf_cflat.data import LabeledImages, Task
from hf_cflat.methods import METHODS, MethodConfig, slca
from hf_cflat.methods.ease import complete_prototypes
from hf_cflat.methods.ranpac import PENALTIES, compute_validation_errors, solve_ridge
from hf_cflat.methods.slca import compute_mean_task_norm
from hf_cflat.models import Classifier, Output, PreprocessingConfig, load_classifier
from hf_cflat.optim import RULES
from tests import tiny
from tests.methods.setups import begin_second_task


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("finetune", -math.log(6 / 10)),
        ("der", -math.log(6 / 20) - math.log(5 / 8)),
        ("replay", -math.log(6 / 20)),
        # At τ = 2 the old classes' odds of 1 : 9 soften to 1 : 3.
        ("icarl", -math.log(6 / 20) - 0.4 * math.log(1 / 4) - 0.6 * math.log(3 / 4)),
        ("lwf", -math.log(6 / 10) - 3 * (0.4 * math.log(1 / 4) + 0.6 * math.log(3 / 4))),
    ],
)
def test_losses_equal_their_closed_forms(checkpoints, name, expected):
    output = Output(None, torch.tensor([[1.0, 9.0, 4.0, 6.0]]).log(), torch.tensor([[1.0, 2.0, 5.0]]).log())
    batch = {"labels": torch.tensor([3]), "soft_targets": torch.tensor([[0.4, 0.6]])}
    assert begin_second_task(name, checkpoints["vit"]).loss(output, batch).item() == pytest.approx(expected)


def test_the_teacher_is_the_model_before_the_task(checkpoints):
    method = begin_second_task("icarl", checkpoints["resnet"])
    batch = {"pixel_values": torch.randn(4, 3, 32, 32)}
    expected = (method.model.eval()(**batch).logits[:, :2] / 2).softmax(1)
    for weight in method.model.train().parameters():
        weight.data += 1
    torch.testing.assert_close(method.prepare_batch(batch)["soft_targets"], expected)


def test_the_teacher_runs_once_a_batch_and_is_never_the_student(make_config, color_dataset, monkeypatch):
    calls, forward = [], Classifier.forward

    def record_forward(self, *inputs):
        calls.append("student" if self.training else "teacher")
        return forward(self, *inputs)

    monkeypatch.setattr(Classifier, "forward", record_forward)
    tasks = ContinualLearner(make_config(rule="cflat", bf16=True)).train(color_dataset)["tasks"]
    assert calls.count("student") == 4 * sum(task["steps"] for task in tasks)
    assert calls.count("teacher") == sum(task["steps"] for task in tasks[1:])


@pytest.mark.parametrize("rule", RULES)
def test_every_rule_learns_under_its_defaults(make_config, color_dataset, scaled_init_vit_path, rule):
    settings = {"model_name_or_path": scaled_init_vit_path, "num_tasks": 2, "num_train_epochs": 5, "method": "replay"}
    learner = ContinualLearner(make_config(rule=rule, **settings))
    results = learner.train(color_dataset)
    assert results["last_accuracy"] >= 80
    assert (results["passes_per_step"] > 1) == (rule not in ("none", "msam"))
    assert (results["trigger_rate"] > 0) == (rule != "none")


@pytest.mark.parametrize(
    ("head_init", "norms", "expected_norms"),
    [
        ("zeros", [1, 3, 6, 10], [1, 3, 1.5, 2.5]),
        ("uniform", [6, 10, 1, 3], [6, 10, 4, 12]),
        ("zeros", [6, 10, 1, 3], [6, 10, 1, 3]),
    ],
)
def test_weight_alignment_equalizes_the_norms_and_keeps_the_biases(checkpoints, head_init, norms, expected_norms):
    method = begin_second_task("wa", checkpoints["vit"])
    method.config.head_init, head = head_init, method.model.head
    head.weight.data = torch.eye(4, 16) * torch.tensor(norms)[:, None]
    head.bias.data += 1
    method.align_head()
    assert head.weight.diagonal().tolist() == expected_norms and head.bias.tolist() == [1] * 4


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_memo_starts_from_the_complete_pretrained_backbone_and_adds_one_stage(checkpoints, family):
    pixel_values = torch.randn(2, 3, 32, 32)
    backbone = load_classifier(checkpoints[family], PreprocessingConfig()).backbone
    model = begin_second_task("memo", checkpoints[family]).model.eval()
    torch.testing.assert_close(model(pixel_values).features, backbone(pixel_values).repeat(1, 2))
    assert count_weights(model.backbone) + count_weights(model.branch) == count_weights(backbone)
    assert count_weights(model.finished) == count_weights(model.branch) < count_weights(backbone)


def count_weights(module):
    return sum(weight.numel() for weight in module.parameters())


def test_gradients_reach_a_resnets_trunk_through_the_frozen_branches(checkpoints):
    model = begin_second_task("memo", checkpoints["resnet"]).model.train()
    pixel_values = torch.randn(2, 3, 32, 32)
    model(pixel_values, model.precompute_batch_features(pixel_values)).features[
        :, : model.backbone.width
    ].sum().backward()
    assert next(model.backbone.parameters()).grad.any() and not model.finished[0].training


@pytest.mark.parametrize("family", ["vit", "dinov2", "timm_vit"])
def test_adapters_start_at_zero_and_are_parallel_to_the_mlp(checkpoints, family):
    model = begin_second_task("ease", checkpoints[family]).model.eval()
    pixel_values, network, adapters = torch.randn(2, 3, 32, 32), model.backbone.network, model.adapter_sets[1]
    torch.testing.assert_close(model.compute_frozen_features(pixel_values, 1)[0], network(pixel_values).logits)
    for adapter in adapters:
        torch.nn.init.normal_(adapter.up.weight, std=10)
    features = model.compute_frozen_features(pixel_values, 1)[0]

    # The reference uses hooks: the adapter reads the second norm's input, and its output is added to the block's.
    def attach_adapter(block, adapter):
        norm_inputs = []
        norm = block.layernorm_after if family == "vit" else block.norm2
        norm.register_forward_pre_hook(lambda _, inputs: norm_inputs.append(inputs[0]))
        block.register_forward_hook(lambda _, __, y: y + 0.1 * adapter.up(adapter.down(norm_inputs.pop()).relu()))

    unadapted = network(pixel_values).logits
    for block, adapter in zip(model.transformer.blocks, adapters, strict=True):
        attach_adapter(block, adapter)
    torch.testing.assert_close(features, network(pixel_values).logits)
    assert (features - unadapted).abs().max() > 0.01


def test_l2p_equals_the_unmodified_vit_with_prompts_after_its_cls_token(checkpoints):
    method = begin_second_task("l2p", checkpoints["vit"])
    model, pixel_values = method.model.eval(), torch.randn(1, 3, 32, 32)
    vit = model.backbone.network.vit
    similarities = torch.cosine_similarity(vit(pixel_values).last_hidden_state[:, 0], model.keys)
    best = similarities.topk(5)
    prompts = model.prompts[best.indices].view(1, 25, 16) + vit.embeddings.position_embeddings[:, :1]
    output, compute_training_output = (
        model(pixel_values),
        model(pixel_values, model.precompute_batch_features(pixel_values)),
    )
    vit.embeddings.register_forward_hook(lambda _, __, tokens: torch.cat([tokens[:, :1], prompts, tokens[:, 1:]], 1))
    torch.testing.assert_close(output.features, vit(pixel_values).last_hidden_state[:, 1:26].mean(1))
    expected = -output.logits[0, 2:].log_softmax(0)[1] - 0.1 * best.values.sum()
    torch.testing.assert_close(method.loss(compute_training_output, {"labels": torch.tensor([3])}), expected)


def test_l2p_votes_in_training_only(checkpoints):
    model = begin_second_task("l2p", checkpoints["vit"]).model
    model.keys.data = torch.eye(10, 16)
    similarities = torch.arange(16.0)
    queries, pixel_values = torch.stack([16 - similarities, 16 - similarities, similarities]), torch.zeros(3, 3, 32, 32)
    voted = model(pixel_values, [model.transformer.embed(pixel_values), queries]).features
    individual = model.classify([queries], pixel_values).features
    torch.testing.assert_close(voted, individual[:1].expand(3, -1))
    assert not torch.allclose(individual[2], individual[0])


def test_slca_samples_from_the_class_gaussians_and_removes_a_bias(checkpoints):
    model = load_classifier(checkpoints["vit"], PreprocessingConfig())
    method, generator = METHODS["slca"](model, MethodConfig("slca")), torch.Generator().manual_seed(0)
    centers, deviations = 5 * torch.eye(4, 16), torch.linspace(0.2, 1, 16)
    labels = torch.arange(4).repeat_interleave(2000)
    features = centers[labels] + deviations * torch.randn(len(labels), 16, generator=generator)
    for index, rows in enumerate(torch.arange(len(labels)).chunk(2)):
        method.begin_task(
            Task(index, 2 * index, ["a", "b"], LabeledImages(None, labels[rows].numpy()), None), generator
        )
        model.head.weight.data[-2:] = 0.1 * centers[2 * index : 2 * index + 2]
        model.head.bias.data[-2:] = 3 * index  # The new classes have the highest logits on every image.
        before = (model.head(features).argmax(1) == labels).float().mean()
        method.end_task(lambda _, rows=rows: features[rows])
    assert before < 0.6 and (model.head(features).argmax(1) == labels).float().mean() > 0.95
    samples = torch.cat([method._sample_features(256, "cpu")[0][:256] for _ in range(20)])
    torch.testing.assert_close((samples.mean(0), samples.std(0)), (0.95 * centers[0], deviations), atol=0.08, rtol=0)


@pytest.mark.parametrize(("task_size", "head_norm"), [(5, 0.005), (3, 0.005), (1, 0)])
def test_slca_keeps_the_old_classes_beside_small_tasks(checkpoints, task_size, head_norm):
    """As with a pretrained backbone: features of large norm with a common direction, and a head of small norm."""
    model = load_classifier(checkpoints["vit"], PreprocessingConfig())
    method, generator = METHODS["slca"](model, MethodConfig("slca")), torch.Generator().manual_seed(0)
    centers, labels = 12 * torch.eye(6, 16), torch.arange(6).repeat_interleave(50)
    features = 5 + centers[labels] + 2 * torch.randn(len(labels), 16, generator=generator)
    for index, rows in enumerate(torch.arange(len(labels)).split(50 * task_size)):
        names, first = [str(label) for label in labels[rows].unique()], task_size * index
        method.begin_task(Task(index, first, names, LabeledImages(None, labels[rows].numpy()), None), generator)
        task_centers = centers[first : first + task_size]
        model.head.weight.data[first:] = head_norm * (task_centers - task_centers.mean(0))
        method.end_task(lambda _, rows=rows: features[rows])
    assert (model.head(features).argmax(1) == labels).float().mean() > 0.9


@given(st.lists(st.integers(0, 3), min_size=1, max_size=8).filter(any))
def test_the_mean_task_norm_equals_a_loop_over_the_tasks(task_sizes):
    logits = torch.randn(3, sum(task_sizes), generator=torch.Generator().manual_seed(0))
    expected = torch.stack([part.norm(dim=1) for part in logits.split(task_sizes, 1) if part.numel()]).mean(0)
    torch.testing.assert_close(compute_mean_task_norm(logits, task_sizes), expected)


def test_slca_bounds_its_alignment_steps_and_keeps_the_accuracy(checkpoints, monkeypatch):
    def align_and_count_steps():
        model = load_classifier(checkpoints["vit"], PreprocessingConfig())
        method, generator = METHODS["slca"](model, MethodConfig("slca")), torch.Generator().manual_seed(0)
        centers, labels = 1 + torch.randn(96, 16, generator=generator), torch.arange(96).repeat_interleave(20)
        features = centers[labels] + 0.6 * torch.randn(len(labels), 16, generator=generator)
        with patch.object(slca, "cross_entropy", wraps=slca.cross_entropy) as loss_function:
            for index, rows in enumerate(torch.arange(len(labels)).chunk(2)):
                images = LabeledImages(None, labels[rows].numpy())
                method.begin_task(Task(index, 48 * index, ["name"] * 48, images, None), generator)
                model.head.weight.data[-48:] = 0.2 * (1 + index) * normalize(centers.chunk(2)[index] - 1)
                method.end_task(lambda _, rows=rows: features[rows])
        return (model.head(features).argmax(1) == labels).float().mean(), loss_function.call_count

    full_accuracy, full_step_count = align_and_count_steps()
    monkeypatch.setattr(slca, "MAX_SAMPLES_PER_EPOCH", 12 * 256)  # The same reduction as at 2,048 classes.
    accuracy, step_count = align_and_count_steps()
    assert (full_step_count, step_count) == (5 * 96, 5 * 12)
    assert accuracy > full_accuracy - 0.02 > 0.9


def test_ease_completes_and_scores_by_its_formulas(checkpoints):
    task_of = [0, 0, 1, 2, 2]
    method = METHODS["ease"]
    options = method.options_class(other_tasks_weight=0.3, plain_weight=0.7)
    model = load_classifier(
        checkpoints["vit"], PreprocessingConfig(), lambda *parts: method.model_class(*parts, options)
    )
    for names in (["a", "b"], ["c"], ["d", "e"]):
        model.add_classes(names, torch.Generator())
    model.prototypes.normal_()
    plain, prototypes = model.prototypes[:, 0], model.prototypes[:, 1:]
    measured, features = prototypes.clone(), torch.randn(4, 1, 16)
    complete_prototypes(prototypes, [2, 1, 2])
    logits = model.classify(list(features), None).logits[0]
    for c, i in enumerate(task_of):
        for j in range(3):
            known = [other for other, task in enumerate(task_of) if task >= j]
            mixed = torch.cosine_similarity(measured[c, i], measured[known, i]).softmax(0) @ measured[known, j]
            torch.testing.assert_close(prototypes[c, j], mixed if j > i else measured[c, j])
        cosines = torch.cosine_similarity(features[1:, 0], prototypes[c])
        expected = (
            cosines[i] + 0.3 / 2 * (cosines.sum() - cosines[i]) + 0.7 * torch.cosine_similarity(features[0], plain[c])
        )
        torch.testing.assert_close(logits[c], expected[0])


@given(st.integers(5, 40), st.integers(2, 20), st.integers(0, 99))
def test_one_decomposition_gives_the_errors_of_separate_ridge_fits(row_count, width, seed):
    random = np.random.default_rng(seed)
    hidden, targets, split = (
        random.normal(size=(row_count, width)),
        random.normal(size=(row_count, 3)),
        int(0.8 * row_count),
    )
    fits = [Ridge(penalty, fit_intercept=False).fit(hidden[:split], targets[:split]) for penalty in PENALTIES[4::4]]
    expected = [((fit.predict(hidden[split:]) - targets[split:]) ** 2).mean() for fit in fits]
    np.testing.assert_allclose(
        compute_validation_errors(torch.tensor(hidden), torch.tensor(targets))[4::4], expected, rtol=1e-6
    )
    weights = solve_ridge(torch.tensor(hidden.T @ hidden), torch.tensor(hidden.T @ targets), 0.1)
    np.testing.assert_allclose(weights.T, Ridge(0.1, fit_intercept=False).fit(hidden, targets).coef_, atol=1e-8)


def test_the_ridge_penalty_rises_until_the_matrix_factorizes():
    gram = torch.tensor([[-0.5]], dtype=torch.float64)
    assert solve_ridge(gram, torch.ones(1, 1, dtype=torch.float64), 1e-3).item() == pytest.approx(1 / (1 - 0.5))


def test_simplecil_is_the_nearest_mean_in_angle_under_the_unmodified_backbone(make_config, checkpoints, color_dataset):
    learner = ContinualLearner(make_config(method="simplecil"))
    learner.train(color_dataset)
    network, processor = (
        cls.from_pretrained(checkpoints["vit"]) for cls in (hf.ViTForImageClassification, hf.AutoImageProcessor)
    )
    train, test = (
        network.vit(**processor(list(split["picture"]), return_tensors="pt")).last_hidden_state[:, 0]
        for split in color_dataset.values()
    )
    means = train.view(-1, 6, 16).mean(0)
    nearest = torch.cosine_similarity(test[:, None], means, dim=2).argmax(1)
    assert [prediction["label"] for prediction in learner.predict(color_dataset["test"]["picture"])] == [
        list(tiny.COLORS)[i] for i in nearest
    ]


def test_slca_trains_on_from_the_unaligned_head(make_config, color_dataset):
    class HeadRecorder(hf.TrainerCallback):
        def on_train_begin(self, args, state, control, model, **kwargs):
            heads.append(model.head.weight.clone())

        on_train_end = on_train_begin

    heads = []
    learner = ContinualLearner(make_config(method="slca"), [HeadRecorder()])
    learner.train(color_dataset)
    assert heads[4][:4].equal(heads[3]) and not learner.model.head.weight.equal(heads[5])


@pytest.mark.parametrize("is_frozen", [False, True])
def test_slca_exempts_frozen_old_heads_from_weight_decay(make_config, color_dataset, tmp_path, is_frozen):
    options = {"freeze_old_heads": is_frozen, "alignment_epochs": 1}
    settings = {"num_tasks": 2, "max_steps": 2, "weight_decay": 1.0, "decay_all_weights": True}
    ContinualLearner(make_config(method="slca", method_options=options, **settings)).train(color_dataset)
    first, second = (load_file(tmp_path / f"run/task-{index}" / slca.STATISTICS_NAME) for index in (0, 1))
    assert [second[name][:3].equal(first[name]) for name in ("weight", "bias")] == [is_frozen] * 2
    assert second["weight"][3:].any()


@pytest.mark.parametrize("family", ["vit", "dinov2", "timm_vit"])
def test_lora_trains_low_rank_updates_and_saves_them_merged(make_config, checkpoints, color_dataset, tmp_path, family):
    ContinualLearner(make_config(family, num_tasks=2, lora_rank=2)).train(color_dataset)
    directories = (checkpoints[family], tmp_path / "run/task-0", tmp_path / "run/task-1")
    weights = [hf.AutoModelForImageClassification.from_pretrained(directory).state_dict() for directory in directories]
    for before, after in pairwise(weights):
        for name, weight in before.items():
            if "fc1.weight" in name:
                assert torch.linalg.matrix_rank(after[name] - weight, atol=1e-6) == 2
            elif "norm" in name or "embed" in name:
                assert after[name].equal(weight)
    cached = [name for name in load_file(tmp_path / "run/task-0/cflat_state.safetensors") if name.startswith("g_vs")]
    assert cached and all("lora" in name or ".head." in name for name in cached)
