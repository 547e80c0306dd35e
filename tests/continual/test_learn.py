"""More tasks later, known classes again, and domains."""

import json
import shutil
from pathlib import Path

import datasets
import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file
from sklearn.datasets import load_digits

from hf_cflat import ContinualConfig, ContinualLearner, InputError
from hf_cflat.continual.inference import Inference
from hf_cflat.data import open_image
from hf_cflat.methods import METHODS
from tests import tiny

CPU_SETTINGS = {"use_cpu": True, "disable_tqdm": True}


@pytest.fixture
def train_first_task(make_config, color_dataset):
    """A function that returns a learner that knows red and green."""

    def train_first_task(**changes):
        (learner := ContinualLearner(make_config(**{"num_tasks": 1} | changes))).train(
            tiny.filter_by_labels(color_dataset, [0, 1])
        )
        return learner

    return train_first_task


@pytest.mark.parametrize("method", sorted(METHODS))
def test_three_separate_calls_equal_one_run(make_config, train_first_task, color_dataset, tmp_path, method):
    settings = {"method": method, "shuffle_classes": False, "planned_tasks": 3, "trigger_threshold": -1}
    settings["num_train_epochs"] = 1
    reference = ContinualLearner(make_config(output_name="reference", **settings)).train(color_dataset)
    learner = train_first_task(output_name="0", **settings)
    for task in (1, 2):
        exported = tmp_path / f"exported-{task}"
        learner.save_pretrained(exported, include_exemplars=True)
        shutil.rmtree(tmp_path / str(task - 1))
        learner = ContinualLearner.from_pretrained(exported, output_dir=str(tmp_path / str(task)), **CPU_SETTINGS)
        results = learner.learn(tiny.filter_by_labels(color_dataset, [2 * task, 2 * task + 1]))
    tiny.assert_same_tasks(tmp_path / "2/task-2", tmp_path / "reference/task-2")
    assert results["accuracy_matrix"][-1] == [None, None, reference["accuracy_matrix"][-1][-1]]
    assert results["last_accuracy"] is results["average_accuracy"] is results["forgetting"] is None


def test_learn_inherits_a_given_lean_until_it_is_overridden(train_first_task, color_dataset, tmp_path):
    train_first_task(lean=1)
    for index, (settings, uses_lean) in enumerate([({"reuse_interval": 2}, True), ({"lean": 0}, False)]):
        learner = ContinualLearner.from_pretrained(tmp_path / "run/task-0", **CPU_SETTINGS)
        data = tiny.filter_by_labels(color_dataset, [2, 3])
        task = learner.learn(data, output_dir=str(tmp_path / str(index)), **settings)["tasks"][1]
        assert (task["passes"] == task["steps"]) == uses_lean


def test_learn_can_replace_an_inherited_max_steps_and_lora_rank(train_first_task, color_dataset, tmp_path):
    train_first_task(max_steps=1, lora_rank=2)
    learner = ContinualLearner.from_pretrained(tmp_path / "run/task-0", **CPU_SETTINGS)
    biases = {name: weight.clone() for name, weight in learner.model.backbone.named_parameters() if "bias" in name}
    data = tiny.filter_by_labels(color_dataset, [2, 3])
    results = learner.learn(data, output_dir=str(tmp_path / "run"), num_train_epochs=2, lora_rank=0)
    assert results["tasks"][1]["steps"] == 2 * (24 + 24) // 8  # The task's images and the memory's, in batches of 8.
    assert not all(bias.equal(learner.model.backbone.get_parameter(name)) for name, bias in biases.items())


def test_a_task_keeps_exact_class_names(make_config, tmp_path):
    directory = Path(tiny.write_class_directories(tmp_path / "data", ["red", "green"]))
    (directory / "red").rename(directory / "NaN")
    ContinualLearner(make_config(method="simplecil", num_tasks=1, exact_class_names=True)).train(directory)
    learner = ContinualLearner.from_pretrained(tmp_path / "run/task-0", **CPU_SETTINGS)
    assert learner.evaluate(directory)["class_accuracies"] == {"NaN": 100, "green": 100}


def test_save_pretrained_expands_the_home_directory(train_first_task, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.chdir(tmp_path)
    train_first_task(method="simplecil").save_pretrained("~/birds")
    assert (tmp_path / "home/birds/learner.json").is_file()


def test_old_classes_are_scored_on_the_available_images(train_first_task, color_dataset, tmp_path):
    learner = train_first_task(num_train_epochs=10)
    assert learner.learn(tiny.filter_by_labels(color_dataset, [2, 3]))["accuracy_matrix"][-1][0] is None
    results = learner.learn(
        {"train": tiny.filter_by_labels(color_dataset, [4, 5])["train"], "test": color_dataset["test"]}
    )
    assert results["accuracy_matrix"][-1] == learner.evaluate(color_dataset)["task_accuracies"]
    assert results["last_accuracy"] == learner.evaluate(color_dataset)["accuracy"] and results["forgetting"] is not None
    assert sorted(path.name for path in (tmp_path / "run").glob("task-*")) == ["task-0", "task-1", "task-2"]


@pytest.mark.parametrize("method", sorted(METHODS))
def test_new_data_may_mix_new_classes_with_known_ones(scaled_init_vit_path, tmp_path, method):
    args = ContinualConfig(
        str(tmp_path / "run"),
        model_name_or_path=scaled_init_vit_path,
        method=method,
        **CPU_SETTINGS | tiny.get_small_method_options(method),
    )
    (learner := ContinualLearner(args)).train(tiny.write_class_directories(tmp_path / "a", ["red", "green", "007"], 30))
    mixed = tiny.write_class_directories(tmp_path / "b", ["a|b", "green", "deep blue"], 30, seed=1)
    if not METHODS[method].takes_known_classes:
        with pytest.raises(InputError, match=f"{method} cannot take more images of a known class.*'green'"):
            learner.learn(mixed)
        return
    assert learner.learn(mixed)["accuracy_matrix"][-1][-1] >= 90
    assert (
        learner.learn(tiny.write_class_directories(tmp_path / "c", ["red", "a|b"], 30, seed=2))["accuracy_matrix"][-1][
            -1
        ]
        >= 90
    )
    reloaded = ContinualLearner.from_pretrained(tmp_path / "run/task-2", **CPU_SETTINGS)
    assert reloaded.model.task_sizes == [3, 2, 0] and sorted(reloaded.model.class_names[3:]) == ["a|b", "deep blue"]
    assert reloaded.evaluate(tmp_path / "b") == learner.evaluate(tmp_path / "b")


@pytest.fixture(scope="module")
def digits():
    """Harder than colors: the first rows of each digit train, and the last 30 test."""
    source = load_digits()
    images = [Image.fromarray(pixels) for pixels in (source.images * 255 / 16).astype(np.uint8)]
    table = datasets.Dataset.from_dict({"image": images, "label": source.target})

    def digits(counts):
        rows = {digit: np.flatnonzero(source.target == digit) for digit in counts}
        parts = {"train": [rows[d][: counts[d]] for d in counts], "test": [rows[d][-30:] for d in counts]}
        return {name: table.select(np.concatenate(part)) for name, part in parts.items()}

    return digits


def test_one_image_cannot_set_ranpacs_penalty_for_all_classes(scaled_init_vit_path, digits, tmp_path):
    settings = {"method": "ranpac", "method_options": {"projection_width": 500}, "horizontal_flip": False}
    args = ContinualConfig(str(tmp_path), model_name_or_path=scaled_init_vit_path, **CPU_SETTINGS | settings)
    old = digits({0: 100, 1: 30, 2: 30, 3: 30})
    before = (learner := ContinualLearner(args)).train(old)["last_accuracy"]
    learner.learn(digits({4: 1}))
    assert learner.evaluate(old)["accuracy"] >= before - 3 > 60


def test_totals_need_every_class_that_was_measured(train_first_task, color_dataset):
    learner = train_first_task(method="simplecil")
    again = learner.learn(
        {"train": color_dataset["train"].select([0, 1]), "test": tiny.filter_by_labels(color_dataset, [0, 1])["test"]}
    )
    assert again["last_accuracy"] == learner.evaluate(color_dataset)["accuracy"]
    partly = learner.learn(
        {
            "train": tiny.filter_by_labels(color_dataset, [2])["train"],
            "test": tiny.filter_by_labels(color_dataset, [0, 2])["test"],
        }
    )
    assert partly["last_accuracy"] is None and partly["accuracy_matrix"][-1][0] is None
    fully = learner.learn(
        {
            "train": tiny.filter_by_labels(color_dataset, [3])["train"],
            "test": tiny.filter_by_labels(color_dataset, [0, 1, 2, 3])["test"],
        }
    )
    assert fully["last_accuracy"] == learner.evaluate(color_dataset)["accuracy"]


def test_options_change_one_by_one(train_first_task, tmp_path):
    train_first_task(method="ease", method_options={"other_tasks_weight": 0.5})
    learner = ContinualLearner.from_pretrained(tmp_path / "run/task-0", method_options='{"plain_weight": 0}')
    assert learner.model.options.other_tasks_weight == 0.5


def test_simplecil_does_not_depend_on_how_a_class_arrives(make_config, color_dataset):
    halves = [{**color_dataset, "train": color_dataset["train"].select(rows)} for rows in (range(12), range(12, 72))]
    (reference := ContinualLearner(make_config(output_name="reference", method="simplecil", num_tasks=1))).train(
        color_dataset
    )
    (learner := ContinualLearner(make_config(method="simplecil", num_tasks=1))).train(halves[0])
    learner.learn(halves[1])
    tiny.assert_same_weights(learner.model, reference.model, 1e-6)


def add_domains(color_dataset):
    """Green is seen by day only, and yellow by night only."""

    def split(part):
        domains = ["night" if row // 6 % 2 else "day" for row in range(len(part))]
        kinds = np.array(part["kind"][:])
        rows = [row for row, kind in enumerate(kinds) if kind in ((0, 1, 2) if domains[row] == "day" else (0, 2, 3))]
        return part.add_column("time", domains).select(rows)

    return datasets.DatasetDict({name: split(part) for name, part in color_dataset.items()})


def test_each_domain_is_a_task_and_shares_the_memory(make_config, color_dataset, tmp_path):
    data = add_domains(color_dataset)
    settings = {"task_column": "time", "num_tasks": None, "memory_size": 16, "shuffle_classes": False}
    results = (learner := ContinualLearner(make_config(task_order=["night", "day"], **settings))).train(data)
    tasks = [(task["domain"], task["class_names"]) for task in results["tasks"]]
    assert tasks == [("night", ["red", "deep blue", "a|b"]), ("day", ["green"])]
    hits = (
        np.array([prediction["label"] for prediction in learner.predict(data["test"]["picture"])])
        == np.array(list(tiny.COLORS))[data["test"]["kind"][:]]
    )
    expected = [100 * hits[np.array(data["test"]["time"][:]) == time].mean() for time in ("night", "day")]
    assert results["accuracy_matrix"][-1] == learner.evaluate(data)["task_accuracies"] == pytest.approx(expected)

    time_of = {row["picture"].tobytes(): row["time"] for row in data["train"]}
    assert [time_of[open_image(image).tobytes()] for image in learner.method.memory.by_class[0]] == [
        "night",
        "day",
        "night",
        "day",
    ]

    ContinualLearner(make_config(output_name="parts", task_order=["night"], planned_tasks=2, **settings)).train(data)
    learner = ContinualLearner.from_pretrained(tmp_path / "parts/task-0", **CPU_SETTINGS)
    later = learner.learn(data, task_order=["day"], output_dir=str(tmp_path / "parts"))
    tiny.assert_same_tasks(tmp_path / "parts/task-1", tmp_path / "run/task-1")
    assert later["accuracy_matrix"] == results["accuracy_matrix"]


def test_saved_column_names_apply_where_the_new_data_has_them(make_config, color_dataset, tmp_path):
    decoy = datasets.DatasetDict(
        {name: part.add_column("label", ["x"] * len(part)) for name, part in color_dataset.items()}
    )
    (learner := ContinualLearner(make_config(method="simplecil", num_tasks=1, label_column_name="kind"))).train(
        tiny.filter_by_labels(decoy, [0])
    )
    learner.learn(tiny.filter_by_labels(decoy, [1]))
    learner.learn(tiny.write_class_directories(tmp_path / "new", ["violet"], count=1))
    assert learner.model.class_names == ["red", "green", "violet"]


def test_an_interrupted_learn_resumes_and_data_is_not_learned_twice(train_first_task, color_dataset, tmp_path):
    new, learner = tiny.filter_by_labels(color_dataset, [2, 3]), train_first_task(save_steps=2)
    ContinualLearner.from_pretrained(tmp_path / "run/task-0", **CPU_SETTINGS).learn(
        new, output_dir=str(tmp_path / "reference")
    )
    learner.callbacks = [tiny.InterruptCallback(5)]
    with pytest.raises(KeyboardInterrupt):
        learner.learn(new)
    with pytest.raises(InputError, match="stopped inside a task"):
        learner.save_pretrained(tmp_path / "half")
    recorder = tiny.StartStepRecorder()
    learner.callbacks = [recorder]
    learner.learn(new)
    assert recorder.steps == [4]
    tiny.assert_same_tasks(tmp_path / "run/task-1", tmp_path / "reference/task-1")
    assert len(learner.learn(new)["tasks"]) == 2
    with pytest.raises(InputError, match="already learned this data"):
        learner.learn(new, rho=0.1)


@pytest.mark.parametrize("change", [{"image_size": 16}, {"method": "slca"}, {"normalize_images": False}])
def test_settings_that_the_model_fixes_are_rejected(train_first_task, color_dataset, change):
    with pytest.raises(InputError, match=f"learned with {min(change)}="):
        train_first_task().learn(tiny.filter_by_labels(color_dataset, [2]), **change)


def test_a_task_without_its_exemplars_predicts_and_says_what_learning_needs(train_first_task, color_dataset, tmp_path):
    trained = train_first_task()
    trained.save_pretrained(tmp_path / "copy")
    assert not list(tmp_path.glob("copy/**/exemplars*"))
    learner = ContinualLearner.from_pretrained(tmp_path / "copy", output_dir=str(tmp_path / "next"), **CPU_SETTINGS)
    assert learner.evaluate(color_dataset) == trained.evaluate(color_dataset)
    with pytest.raises(InputError, match="include_exemplars"):
        learner.learn(tiny.filter_by_labels(color_dataset, [2]))
    assert not (tmp_path / "next").exists()


@pytest.mark.parametrize(
    "name",
    [
        "task-0/model.safetensors",
        "task-0/cflat_state.safetensors",
        "task-0/class_means.safetensors",
        "exemplars/task-0/exemplars.safetensors",
    ],
)
def test_corruption_of_unchanged_size_is_detected(train_first_task, tmp_path, name):
    train_first_task(num_train_epochs=1)
    content = bytearray((tmp_path / "run" / name).read_bytes())
    content[-1] ^= 1
    (tmp_path / "run" / name).write_bytes(content)
    with pytest.raises(InputError, match=f"{name} is corrupt"):
        ContinualLearner.from_pretrained(tmp_path / "run/task-0")


@pytest.mark.parametrize(("given", "expected"), [(None, True), (False, False)])
def test_a_task_inherits_bf16_only_if_the_user_turned_it_off(train_first_task, tmp_path, monkeypatch, given, expected):
    monkeypatch.setattr("hf_cflat.continual.hardware.is_bf16_faster", lambda use_cpu: False)
    train_first_task(method="simplecil", bf16=given)
    monkeypatch.setattr("hf_cflat.continual.hardware.is_bf16_faster", lambda use_cpu: True)
    assert ContinualLearner.from_pretrained(tmp_path / "run/task-0").args.bf16 == expected


def test_later_tasks_never_test_on_a_trained_image(train_first_task, color_dataset, tmp_path):
    learner = train_first_task(method="simplecil")
    learner.learn(tiny.filter_by_labels(color_dataset, [2]), output_dir=str(tmp_path / "second"))
    new = tiny.filter_by_labels(color_dataset, [3])
    test = datasets.concatenate_datasets([new["test"], tiny.filter_by_labels(color_dataset, [0, 1, 2])["train"]])
    learner = ContinualLearner.from_pretrained(tmp_path / "second/task-1", **CPU_SETTINGS)
    results = learner.learn({"train": new["train"], "test": test}, output_dir=str(tmp_path / "third"))
    assert [accuracy is None for accuracy in results["class_accuracies"][-1]] == [True, True, True, False]


@pytest.mark.parametrize("method", ["finetune", "l2p"])
def test_a_task_that_the_method_cannot_learn_from_is_rejected(train_first_task, color_dataset, method):
    with pytest.raises(InputError, match="task 1 has one"):
        train_first_task(method=method, num_train_epochs=1).learn(tiny.filter_by_labels(color_dataset, [2]))


def update_json(path, **entries):
    path.write_text(json.dumps(json.loads(path.read_bytes()) | entries))


def test_nothing_in_a_task_directory_runs_or_reaches_outside_it(train_first_task, checkpoints, tmp_path):
    trained, directory = train_first_task(), tmp_path / "run/task-0"
    (directory / "code.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    (directory / "adapter_config.json").write_text(json.dumps({"base_model_name_or_path": checkpoints["vit"]}))
    settings = json.loads((directory / "learner.json").read_bytes())["settings"]
    injected = {
        "push_to_hub": True,
        "hub_model_id": "other/repo",
        "output_dir": "elsewhere",
        "accelerator_config": "x.json",
    }
    update_json(directory / "learner.json", settings=settings | injected, checksums={"../run.json": ""})
    update_json(
        directory / "config.json",
        auto_map={"AutoConfig": "code.A", "AutoModelForImageClassification": "code.B"},
        transformers_weights=f"{checkpoints['vit']}/model.safetensors",
        _attn_implementation_internal="other/kernel",
        attn_implementation="other/kernel",
    )
    update_json(directory / "preprocessor_config.json", auto_map={"AutoImageProcessor": "code.C"})
    learner = ContinualLearner.from_pretrained(directory, **CPU_SETTINGS)
    tiny.assert_same_weights(learner.model, trained.model)
    assert not (tmp_path / "ran").exists()
    assert all(getattr(learner.args, name) != value for name, value in injected.items())


@pytest.mark.parametrize("entry", [{"architecture": "local-dir:.."}, {"model_args": {"checkpoint_path": "../x.pth"}}])
def test_a_timm_task_cannot_name_another_file(train_first_task, tmp_path, entry):
    train_first_task(family="timm_vit")
    update_json(tmp_path / "run/task-0/config.json", **entry)
    with pytest.raises(InputError, match="points outside"):
        ContinualLearner.from_pretrained(tmp_path / "run/task-0")


@pytest.mark.parametrize("method", ["replay", "simplecil", "slca", "ease", "ranpac"])
def test_features_in_chunks_and_on_disk_give_the_same_model(make_config, color_dataset, tmp_path, monkeypatch, method):
    ContinualLearner(make_config(output_name="reference", method=method, num_tasks=2)).train(color_dataset)
    sizes, run = [], Inference.run
    monkeypatch.setattr(Inference, "run", lambda self, take: sizes.append(len(self.images)) or run(self, take))
    monkeypatch.setattr("hf_cflat.data.chunks.CHUNK_SIZE", 15)
    monkeypatch.setattr("hf_cflat.continual.feature_store.BYTES_IN_MEMORY", 1)
    ContinualLearner(make_config(method=method, num_tasks=2)).train(color_dataset)
    assert max(sizes) == 15
    # RanPAC picks its penalty on the first chunk, so only its statistics are the same.
    name = "task-1/ridge_statistics.safetensors" if method == "ranpac" else "task-1/model.safetensors"
    chunked, reference = (load_file(tmp_path / run / name) | {"penalty": 0} for run in ("run", "reference"))
    torch.testing.assert_close(chunked, reference, atol=1e-3, rtol=1e-4)


def test_learn_rejects_a_directory_with_a_later_checkpoint_of_another_run(train_first_task, color_dataset, tmp_path):
    learner = train_first_task(max_steps=1)
    (tmp_path / "run/training/task-2/checkpoint-2").mkdir(parents=True)
    with pytest.raises(InputError, match="holds another run"):
        learner.learn(tiny.filter_by_labels(color_dataset, [2, 3, 4, 5]), num_tasks=2)


def test_a_loaded_task_resumes_the_learn_call_of_the_learner_that_trained_it(train_first_task, color_dataset, tmp_path):
    new, learner = tiny.filter_by_labels(color_dataset, [2, 3]), train_first_task(max_steps=2, save_steps=1)
    learner.callbacks = [tiny.InterruptCallback(1)]
    with pytest.raises(KeyboardInterrupt):
        learner.learn(new)
    learner = ContinualLearner.from_pretrained(tmp_path / "run/task-0", **CPU_SETTINGS)
    recorder = tiny.StartStepRecorder()
    learner.callbacks = [recorder]
    learner.learn(new, output_dir=str(tmp_path / "run"))
    assert recorder.steps == [1]


def test_a_change_of_method_is_reported_before_its_inherited_options(train_first_task, color_dataset):
    with pytest.raises(InputError, match="learned with method='damped_lda'"):
        train_first_task(method="damped_lda", max_steps=1).learn(color_dataset, method="finetune")
