import json

import pytest
import torch
import yaml
from safetensors import safe_open
from safetensors.torch import load_file
from transformers import TrainerCallback

from hf_cflat import ContinualConfig, ContinualLearner, InputError
from tests import tiny
from tests.tiny import InterruptCallback, read_files

PIPELINE_SCRIPT = """
import json, sys
from transformers import pipeline
directories, images = json.loads(sys.argv[1])
pipelines = [pipeline("image-classification", directory) for directory in directories]
print(json.dumps([[best for best, in classify(images, top_k=1)] for classify in pipelines]))
assert "hf_cflat" not in sys.modules
"""


def test_an_unmodified_pipeline_gives_the_learners_predictions(make_config, color_dataset, tmp_path):
    paths = [str(tmp_path / f"{row}.png") for row in range(len(color_dataset["test"]))]
    for image, path in zip(color_dataset["test"]["picture"], paths, strict=True):
        image.save(path)
    truth = color_dataset["test"].features["kind"].int2str(list(color_dataset["test"]["kind"]))
    expected = []
    for family in tiny.FAMILIES:
        learner = ContinualLearner(make_config(family, family, image_size=40))
        last_accuracy = learner.train(color_dataset)["last_accuracy"]
        expected.append(learner.predict(paths))
        hits = [prediction["label"] == name for prediction, name in zip(expected[-1], truth, strict=True)]
        assert 100 * sum(hits) / len(hits) == pytest.approx(last_accuracy)

    job = json.dumps([[str(tmp_path / family / "task-2") for family in tiny.FAMILIES], paths])
    for pipeline_predictions, predictions in zip(tiny.run_python(PIPELINE_SCRIPT, job), expected, strict=True):
        assert pipeline_predictions == [
            {"label": prediction["label"], "score": pytest.approx(prediction["score"], abs=1e-4)}
            for prediction in predictions
        ]


def test_run_directory_layout(make_config, color_dataset, tmp_path):
    results = ContinualLearner(make_config(save_steps=2)).train(color_dataset)
    run = tmp_path / "run"
    assert json.loads((run / "results.json").read_bytes()) == {"format_version": 7, **results}
    assert yaml.safe_load(yaml.safe_dump(results)) == results
    assert sorted(results["config"]["class_order"]) == sorted(tiny.COLORS)
    expected_entries = {"results.json", "run.json", "exemplars", "image_hashes", "task-0", "task-1", "task-2"}
    assert {path.name for path in run.glob("[!.]*")} == expected_entries
    model_files = {"config.json", "model.safetensors", "preprocessor_config.json"}
    state_files = {"cflat_state.safetensors", "class_means.safetensors"}
    assert set(read_files(run / "task-1")) == {*model_files, *state_files, "learner.json"}
    assert set(read_files(run / "exemplars/task-1")) == {"exemplars.safetensors"}
    assert all(safe_open(run / "task-1" / name, "pt").metadata() == {"format_version": "7"} for name in state_files)
    id2label = json.loads((run / "task-1/config.json").read_bytes())["id2label"]
    assert list(id2label.values()) == results["config"]["class_order"][:4]
    assert str(tmp_path / "run") not in (run / "task-1/learner.json").read_text()


def test_a_saved_task_loads_evaluates_and_saves_unchanged(make_config, color_dataset, tmp_path):
    results = ContinualLearner(make_config()).train(color_dataset)
    learner = ContinualLearner.from_pretrained(tmp_path / "run/task-1", bf16=False, use_cpu=True)
    scores = learner.evaluate(color_dataset)
    assert (scores["task_accuracies"], scores["skipped"]) == (results["accuracy_matrix"][1], 10)
    learner.save_pretrained(tmp_path / "copy")
    copy, original = read_files(tmp_path / "copy"), read_files(tmp_path / "run/task-1")
    assert all(copy[name] == original[name] for name in original if name.endswith(".safetensors"))
    with pytest.raises(InputError, match="not empty"):
        learner.save_pretrained(tmp_path / "run")


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("vit", {"method": "icarl", "bf16": True, "trigger_threshold": 0}),
        ("vit", {"method": "icarl", "lean": 2.5}),
        ("timm_resnet", {"method": "replay", "gradient_accumulation_steps": 2, "num_train_epochs": 3}),
        ("dinov2", {"method": "finetune", "rule": "sssam", "dataloader_num_workers": 1}),
        ("vit", {"method": "ease", "dataloader_num_workers": 1, "dataloader_persistent_workers": True}),
        ("timm_vit", {"method": "der", "lora_rank": 2, "lr_milestones": [1], "schedule_by_epoch": True}),
    ],
)
def test_an_interrupted_run_ends_bit_equal(make_config, color_dataset, tmp_path, family, settings):
    uninterrupted = ContinualLearner(make_config(family, "uninterrupted", **settings)).train(color_dataset)
    learner, interruption_count = ContinualLearner(make_config(family, "resumed", save_steps=2, **settings)), 0
    recorder = tiny.StartStepRecorder()
    while True:
        learner.callbacks = [InterruptCallback(5), recorder]
        try:
            resumed = learner.train(color_dataset)
            break
        except KeyboardInterrupt:
            interruption_count += 1
    assert interruption_count >= 3 and sum(step > 0 for step in recorder.steps) >= 2
    assert resumed["trigger_rate"] > 0
    assert (resumed["accuracy_matrix"], resumed["passes_per_step"]) == (
        uninterrupted["accuracy_matrix"],
        uninterrupted["passes_per_step"],
    )
    tiny.assert_same_tasks(tmp_path / "uninterrupted/task-2", tmp_path / "resumed/task-2")


@pytest.mark.oldest
@pytest.mark.parametrize("settings", [{}, {"method": "icarl"}, {"method": "ease"}, {"lora_rank": 2}], ids=str)
def test_default_turbo_saves_its_caches_and_gates_in_every_task(checkpoints, color_dataset, tmp_path, settings):
    args = ContinualConfig(str(tmp_path), model_name_or_path=checkpoints["vit"], num_tasks=2, **settings)
    for index, task in enumerate(ContinualLearner(args).train(color_dataset)["tasks"]):
        state = load_file(tmp_path / f"task-{index}/cflat_state.safetensors")
        g_vf = torch.cat([tensor.flatten() for name, tensor in state.items() if name.startswith("g_vf.")])
        assert g_vf.norm().item() == pytest.approx(1, abs=1e-3)
        assert state["sharpness_gate.observations"] == task["steps"] - 2 and state["flatness_gate.mean"] > 0
        assert task["anchors"] >= 1 and task["passes"] >= task["steps"] + 3


@pytest.mark.parametrize(
    ("settings", "expected"),
    [({"lean": 1}, [True] * 3), ({"lean": 1, "first_task": {"lean": 0}}, [False, True, True])],
)
def test_lean_replaces_the_gates_in_the_tasks_that_set_it(make_config, color_dataset, settings, expected):
    tasks = ContinualLearner(make_config(**settings)).train(color_dataset)["tasks"]
    assert [task["passes"] == task["steps"] == task["shortcuts"] + 1 for task in tasks] == expected


def test_tasks_below_min_steps_equal_plain_training(make_config, color_dataset, tmp_path, caplog):
    for rule in ("turbo", "none"):
        with caplog.at_level("INFO", "hf_cflat"):
            ContinualLearner(make_config(output_name=rule, rule=rule, num_tasks=2, min_steps=50)).train(color_dataset)
    assert len({(tmp_path / rule / "task-1/model.safetensors").read_bytes() for rule in ("turbo", "none")}) == 1
    assert caplog.text.count("fewer than min_steps=50") == 2


@pytest.mark.parametrize("rule", ["turbo", "cflat", "sam"])
def test_a_head_of_zeros_is_not_perturbed(make_config, color_dataset, rule):
    def train_two_steps(directory, **settings):
        (learner := ContinualLearner(make_config(output_name=directory, num_tasks=1, max_steps=2, **settings))).train(
            color_dataset
        )
        return learner.model

    plain = train_two_steps("plain", rule="none")
    tiny.assert_same_weights(train_two_steps("default", rule=rule, plain_steps=ContinualConfig.plain_steps), plain)
    with pytest.raises(AssertionError):
        tiny.assert_same_weights(train_two_steps("perturbed", rule=rule, plain_steps=0), plain, 1e-4)


def test_a_finished_run_is_reported_again_and_another_is_rejected(make_config, color_dataset, tmp_path):
    first = ContinualLearner(make_config()).train(color_dataset)
    before = read_files(tmp_path / "run")
    assert ContinualLearner(make_config(), [InterruptCallback(0)]).train(color_dataset) == first
    with pytest.raises(InputError, match=r"another run, with rho=0\.05, not 0\.1"):
        ContinualLearner(make_config(rho=0.1)).train(color_dataset)
    with pytest.raises(InputError, match="another run, with other data"):
        ContinualLearner(make_config()).train(
            {"train": color_dataset["train"].select(range(60)), "test": color_dataset["test"]}
        )
    assert read_files(tmp_path / "run") == before
    (tmp_path / "run/task-0").rename(tmp_path / "moved")
    with pytest.raises(InputError, match="no task-0"):
        ContinualLearner(make_config()).train(color_dataset)


def test_a_run_that_saved_nothing_does_not_block_its_directory(make_config, color_dataset):
    with pytest.raises(KeyboardInterrupt):
        ContinualLearner(make_config(), [InterruptCallback(1)]).train(color_dataset)
    assert ContinualLearner(make_config(rho=0.1)).train(color_dataset)["config"]["rho"] == 0.1


def test_two_runs_cannot_share_a_directory(make_config, color_dataset):
    class ConcurrentRunCallback(TrainerCallback):
        def on_train_begin(self, *args, **kwargs):
            second_learner.train(color_dataset)

    second_learner = ContinualLearner(make_config())
    with pytest.raises(InputError, match="Another run is using"):
        ContinualLearner(second_learner.args, [ConcurrentRunCallback()]).train(color_dataset)


def test_batch_norm_never_gets_a_batch_of_one(make_config, color_dataset):
    data = {"train": color_dataset["train"].select(range(17)), "test": color_dataset["test"]}
    assert ContinualLearner(make_config("timm_resnet", num_tasks=1)).train(data)["tasks"][0]["steps"] == 4


@pytest.mark.parametrize("family", ["vit", "timm_vit"])
def test_activation_checkpointing_recomputes_and_gives_equal_weights(make_config, color_dataset, family):
    def train(name, **settings):
        calls = []

        def count_call(module, inputs):
            calls.append(isinstance(module, torch.nn.LayerNorm))

        learner = ContinualLearner(make_config(family, name, num_tasks=1, **settings))
        with torch.nn.modules.module.register_module_forward_pre_hook(count_call):
            pass_count = learner.train(color_dataset)["tasks"][0]["passes"]
        return learner.model, sum(calls), pass_count

    expected, expected_calls, pass_count = train("stored")
    recomputed, call_count, _ = train("recomputed", activation_checkpointing=True)
    assert call_count - expected_calls == 4 * pass_count  # Both norms of both blocks run again in every backward.
    tiny.assert_same_weights(recomputed, expected)


def test_one_compiled_block_serves_every_block_pass_and_task(make_config, color_dataset):
    graphs, calls = [], []

    def compile_graph(graph, inputs):
        graphs.append(graph)
        return lambda *arguments: calls.append(graph) or graph(*arguments)

    torch.compiler.reset()
    with torch.compiler.set_stance(force_backend=compile_graph):
        learner = ContinualLearner(make_config(torch_compile=True, rule="cflat", per_device_train_batch_size=10))
        tasks = learner.train(color_dataset)["tasks"]
    torch.compiler.reset()  # torch 2.8 crashes on a cache entry whose backend has been freed.
    # Of the model's two blocks, the last computes the CLS row only, and is not compiled.
    assert len(graphs) == 1 and len(calls) == sum(task["passes"] for task in tasks) > 0
