"""Editing classes, blocking regressions, extending a foreign classifier, and scores."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from datasets import Dataset, Image
from sklearn.metrics import confusion_matrix
from transformers import AutoModelForImageClassification, pipeline

from hf_cflat import ContinualConfig, ContinualLearner, InputError, RegressionError
from hf_cflat.analysis import Run, write_report
from hf_cflat.cli import main
from hf_cflat.continual.scoring import compute_reliability, find_confusions
from hf_cflat.formats.checks import compute_calibration_error
from hf_cflat.methods import METHODS
from tests import tiny
from tests.analysis.test_report import Page

CPU_SETTINGS = {"use_cpu": True, "disable_tqdm": True, "bf16": False}
OLD_NAMES = ["007", "a|b", "green", "red"]
PIXELS = torch.randn(3, 3, tiny.SIZE, tiny.SIZE, generator=torch.Generator().manual_seed(0))


@pytest.fixture(scope="module")
def template_directory(scaled_init_vit_path, tmp_path_factory):
    root = tmp_path_factory.mktemp("maintenance")
    tiny.write_class_directories(root / "old", OLD_NAMES, 20)
    tiny.write_class_directories(root / "checks", OLD_NAMES, 10, seed=1)
    tiny.write_class_directories(root / "new", ["deep blue", "violet"], 20, seed=2)
    tiny.write_class_directories(root / "bad", ["red"], 40, seed=3)
    (root / "bad/red").rename(root / "bad/<b>crimson")
    settings = {"method_options": {"train_backbone": False}, "shuffle_classes": False, "num_tasks": 2, **CPU_SETTINGS}
    args = ContinualConfig(str(root / "run"), model_name_or_path=scaled_init_vit_path, **settings)
    ContinualLearner(args).train(root / "old")
    return root


@pytest.fixture
def learner(template_directory, tmp_path, monkeypatch):
    """The learner of run/task-1, in a working directory that also has the datasets."""
    monkeypatch.chdir(shutil.copytree(template_directory, tmp_path / "copy"))
    return load_learner("run/task-1")


def load_learner(path):
    return ContinualLearner.from_pretrained(path, output_dir="run", **CPU_SETTINGS)


def list_images(directory):
    return sorted(map(str, Path(directory).rglob("*.png")))


def read_json(path):
    return json.loads(Path(path).read_bytes())


@torch.no_grad()
def compute_logits(learner):
    return learner.model.eval()(PIXELS).logits


def test_edit_command_writes_a_task_that_learn_report_and_push_continue(learner, hub):
    flags = ["--remove", "007", "--rename", "RED=a, b", "--merge", "green, a|b=<i>lime"]
    main(["edit", "--model_name_or_path", "run/task-1", "--output_dir", "run", *flags])
    classifier = pipeline("image-classification", "run/task-2", device="cpu")
    labels = [classifier(f"checks/{name}/0.png")[0]["label"] for name in ("a|b", "green", "red")]
    assert labels == ["<i>lime", "<i>lime", "a, b"] and len(classifier.model.config.id2label) == 2

    results = load_learner("run/task-2").learn("new")
    assert results["config"]["class_order"] == ["<i>lime", "a, b", "deep blue", "violet"]
    assert results["class_accuracies"] == [[None], [None, 100], None, [None, None, 100, 100]]
    main(["edit", "--model_name_or_path", "run/task-3", "--output_dir", "run", "--merge", '"a, b",violet=warm'])
    page = Page(write_report([Run.load("run")], "report"))
    assert [row[2] for row in page.tables["tasks"]] == ["2", "4", "2", "4", "3"]
    assert "merged green, a|b into <i>lime" in page.text and "<i>" not in page.source
    main(["push", "run", "--hub_model_id", "me/birds"])
    assert list(hub.repos["me/birds"].tags) == [f"task-{index}" for index in range(5)]
    assert load_learner("me/birds").model.class_names == ["<i>lime", "warm", "deep blue"]


@pytest.mark.parametrize("method", sorted(METHODS))
def test_removal_and_renaming_keep_the_other_logits(make_config, color_dataset, tmp_path, method):
    learner = ContinualLearner(make_config(method=method, num_tasks=2, max_steps=1, shuffle_classes=False))
    learner.train(tiny.filter_by_labels(color_dataset, [0, 1, 2, 3]))
    expected = compute_logits(learner)
    changes = {"remove": ["green"], "rename": {"red": "a|b", "a|b": "red"}}
    if method in ("der", "ease", "memo", "dualprompt", "coda_prompt"):
        with pytest.raises(InputError, match=f"method='{method}' cannot edit classes"):
            learner.edit(tmp_path / "run", **changes)
        assert compute_logits(learner).equal(expected) and not (tmp_path / "run/task-2").exists()
        return
    learner.edit(tmp_path / "edited", **changes)
    reloaded = ContinualLearner.from_pretrained(tmp_path / "edited/task-2", **CPU_SETTINGS)
    for edited in (learner, reloaded):
        assert edited.model.class_names == ["a|b", "deep blue", "red"] and edited.model.task_sizes == [1, 2, 0]
        torch.testing.assert_close(compute_logits(edited), expected[:, [0, 2, 3]])
    exemplars = reloaded.method.get_exemplars()
    if exemplars:
        pixels = exemplars.preprocess(np.flatnonzero(exemplars.labels == 1), reloaded.model.preprocessing)
        assert torch.cat(pixels).mean((2, 3)).argmax(1).unique().tolist() == [2]  # The blue channel.
    reloaded.learn(tiny.filter_by_labels(color_dataset, [1, 4]), output_dir=str(tmp_path / "edited"))
    assert reloaded.model.class_names[3:] == ["green", "[bold]écru"]


@pytest.mark.parametrize("method", ["damped_lda", "simplecil", "ranpac"])
def test_merge_equals_training_on_the_merged_class(learner, scaled_init_vit_path, method):
    options = {"damped_lda": {"train_backbone": False}, "ranpac": {"projection_width": 64}}.get(method)
    settings = {"method": method, "method_options": options, "max_steps": 1, "shuffle_classes": False, **CPU_SETTINGS}
    learner = ContinualLearner(ContinualConfig("merged", model_name_or_path=scaled_init_vit_path, **settings))
    learner.train(tiny.make_color_dataset(8, 1))
    learner.edit("merged", merge={"warm": ["red", "a|b"]})
    images = tiny.make_color_dataset(8, 1)["train"]
    labels = torch.tensor([0, 1, 2, 0, 3, 4])[images["kind"][:]]
    with torch.no_grad():
        features = learner.model.eval()(learner.model.preprocessing(images["picture"][:])).features.double()
    means = torch.stack([features[labels == label].mean(0) for label in range(5)])
    if method == "ranpac":
        hidden = learner.model.project_features(features.float()).double()
        expected = hidden.T @ torch.eye(5).double()[labels]
        torch.testing.assert_close(learner.method.correlation, expected, atol=1e-2, rtol=1e-4)
    elif method == "simplecil":
        torch.testing.assert_close(learner.model.head.weight, (means / means.norm(dim=1, keepdim=True)).float())
    else:
        torch.testing.assert_close(learner.method.statistics.means, means.float())
    assert learner.model.class_names[0] == "warm" and learner.model.head.out_features == 5


def test_removing_all_classes_of_the_first_task_leaves_a_task_that_learns(learner):
    learner.edit("run", remove=["007", "a|b"])
    assert load_learner("run/task-2").learn("new")["accuracy_matrix"][-1] == [None, None, None, 100]


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ([], "The edit is empty"),
        (["--remove", "gren"], "no class 'gren'. Did you mean green?"),
        (["--remove", "red", "--rename", "red=x"], "names the class 'red' 2 times"),
        (["--rename", "red=x", "--rename", "red=y"], "names a class twice"),
        (["--rename", "red=green"], "2 classes named 'green'"),
        (["--rename", "red=x", "--rename", "green=x"], "2 classes named 'x'"),
        (["--rename", "red= "], "not a class name"),
        (["--rename", "red"], "Write it as --rename OLD=NEW"),
        (["--merge", "red=x"], "two or more classes"),
        ([f"--remove={name}" for name in OLD_NAMES], "removes every class"),
        (["--remove", "007", "--model_name_or_path", "run/task-0"], "does not end with this task"),
    ],
)
def test_invalid_edit_changes_no_file(learner, capsys, flags, cause):
    before = tiny.read_files("run")
    with pytest.raises(SystemExit, match="2"):
        main(["edit", "--model_name_or_path", "run/task-1", "--output_dir", "run", *flags])
    assert cause in capsys.readouterr().err and tiny.read_files("run") == before


@pytest.mark.parametrize("family", ["vit", "timm_resnet"])
def test_labels_edited_in_config_json_are_rejected(make_config, color_dataset, tmp_path, hub, family):
    ContinualLearner(make_config(family, method="simplecil", num_tasks=1)).train(color_dataset)
    path = tmp_path / "run/task-0/config.json"
    path.write_text(path.read_text().replace('"red"', '"it\'s red"'))
    with pytest.raises(InputError, match=r"\"it's red\", but learner.json has 'red'.*edit '--rename=red=it'\"'\"'s"):
        ContinualLearner.from_pretrained(path.parent)
    with pytest.raises(SystemExit, match="2"):
        main(["push", str(path.parent), "--hub_model_id", "me/birds"])
    assert not hub.repos["me/birds"].tags


def test_harmful_update_is_saved_as_failed_and_cannot_be_shipped(learner, hub, capsys):
    command = "learn --model_name_or_path run/task-1 --dataset_name bad --output_dir run --regression_dataset checks"
    with pytest.raises(SystemExit, match="3"):
        main(f"{command} --max_accuracy_drop 2 --push_to_hub --hub_model_id me/birds".split())
    assert "'<b>crimson' collides with 'red'" in capsys.readouterr().out
    assert not hub.repos["me/birds"].tags and not Path("run/task-2").exists()

    check = read_json("run/failed-task-2/learner.json")["history"][-1]["regression"]
    classifier = pipeline("image-classification", "run/failed-task-2", device="cpu")
    is_correct = [classifier(path)[0]["label"] == Path(path).parent.name for path in list_images("checks")]
    assert check["failed"] and check["before"] == 100 and check["after"] == pytest.approx(100 * np.mean(is_correct))
    assert check["classes"][0] == {"name": "red", "before": 100, "after": pytest.approx(10 * sum(is_correct[30:]))}
    page = Page(write_report([Run.load("run")], "report"))
    assert "Update 2: 1 new class, failed" in page.text and "<b>crimson" not in page.source
    assert page.tables["collisions"][0][:2] == ["<b>crimson", "red"]
    assert ["red", "<b>crimson", str(is_correct.count(False))] in [row[:3] for row in page.tables["confusions"]]
    assert ["red", "100.0", f"{check['classes'][0]['after']:.1f}"] in [row[:3] for row in page.tables["comparisons"]]

    failed = load_learner("run/failed-task-2")
    for ship in (
        lambda: failed.push_to_hub("me/birds"),
        lambda: failed.save_pretrained("exported"),
        lambda: failed.learn("new"),
        lambda: failed.edit("x", ["red"]),
    ):
        with pytest.raises(InputError, match="exceeded its max_accuracy_drop"):
            ship()
    main(f"{command.replace('bad', 'new')} --max_accuracy_drop 0".split())
    assert read_json("run/results.json")["tasks"][2]["regression"]["failed"] is False and Path("run/task-2").is_dir()


def test_learner_is_back_at_its_task_after_a_regression_and_keeps_the_limit(learner):
    expected = compute_logits(learner)
    checks = tiny.filter_by_labels(tiny.make_color_dataset(20, 10), [0, 1])["test"]
    with pytest.raises(RegressionError):
        learner.learn("bad", output_dir="next", regression_dataset=checks, max_accuracy_drop=2)
    assert compute_logits(learner).equal(expected) and len(learner.history) == 2
    with pytest.raises(InputError, match="regression_dataset"):  # A rejected call must not replace the dataset.
        learner.learn("new", regression_dataset=checks.select([]))
    check = learner.learn("new")["tasks"][2]["regression"]
    assert (check["image_count"], check["max_accuracy_drop"], check["failed"]) == (20, 2, False)


def test_later_failure_in_a_run_also_holds_back_its_earlier_tasks(learner, hub):
    Path("bad/<b>crimson").rename("new/z")
    settings = {"regression_dataset": "checks", "max_accuracy_drop": 2, "push_to_hub": True, "hub_model_id": "me/birds"}
    with pytest.raises(RegressionError):
        learner.learn("new", num_tasks=2, **settings)
    assert not hub.repos["me/birds"].tags and learner.model.class_names[4:] == ["deep blue", "violet"]
    load_learner("run/task-1").learn("new", num_tasks=2, **settings | {"max_accuracy_drop": 100})
    assert list(hub.repos["me/birds"].tags) == [f"task-{index}" for index in range(4)]


def test_regression_and_test_images_follow_their_class_through_edits(learner):
    learner.edit("run", remove=["007"], rename={"red": "scarlet"}, merge={"lime": ["green", "a|b"]})
    learner.edit("run", rename={"scarlet": "ruby"})
    metrics = learner.evaluate("checks")
    assert metrics["class_accuracies"] == {"ruby": 100, "lime": 100} and metrics["skipped"] == 10
    check = learner.learn("bad", regression_dataset="checks")["tasks"][-1]["regression"]
    assert [(entry["name"], entry["before"]) for entry in check["classes"]] == [("ruby", 100), ("lime", 100)]
    assert check["image_count"] == 30 and check["after"] < 100


def test_evaluate_matches_a_class_whose_spelling_has_changed(learner):
    learner.edit("run", rename={"red": "RED"})
    Path("checks/red").rename("checks/Red")
    assert learner.evaluate("checks")["class_accuracies"]["RED"] == 100


def test_removed_class_can_be_learned_again_from_two_domains(learner):
    learner.edit("run", remove=["red"])
    images = [str(path) for path in sorted(Path("old/red").iterdir())]
    table = Dataset.from_dict({"image": images, "label": ["red"] * 20, "site": ["a", "b"] * 10})
    results = learner.learn(table.cast_column("image", Image()), task_column="site")
    assert [task["domain"] for task in results["tasks"][-2:]] == ["a", "b"]


def test_edit_does_not_permit_learning_the_same_images_twice(learner):
    learner.learn("new")
    learner.edit("run", remove=["violet"])
    with pytest.raises(InputError, match="task-3 has already learned this data"):
        learner.learn("new")
    shutil.rmtree("new/deep blue")
    assert learner.learn("new")["config"]["class_order"][-2:] == ["deep blue", "violet"]


def test_training_images_are_not_regression_images(learner):
    shutil.copytree("old/red", "checks/red", dirs_exist_ok=True)
    held_out_count = learner.history[1].scores["head"].reliability[-1].image_count
    assert (
        30
        < learner.learn("new", regression_dataset="checks")["tasks"][2]["regression"]["image_count"]
        < 30 + held_out_count
    )


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"max_accuracy_drop": 1}, "Set regression_dataset"),
        ({"max_accuracy_drop": -1, "regression_dataset": "checks"}, "out of range"),
        ({"regression_dataset": "bad"}, "regression_dataset: The model knows none of its classes"),
        ({"reference_dataset": "checks"}, "only to a classifier that was trained elsewhere"),
    ],
)
def test_invalid_check_settings_stop_before_training(learner, settings, cause):
    with pytest.raises(InputError, match=cause):
        learner.learn("new", output_dir="next", **settings)
    assert not Path("next").exists()


def test_train_says_that_it_drops_the_checkpoints_classes(make_config, color_dataset, caplog):
    with caplog.at_level("INFO", "hf_cflat"):
        ContinualLearner(make_config(method="simplecil", num_tasks=1)).train(color_dataset)
    assert "`hf-cflat learn` keeps them" in caplog.text


def test_train_rejects_a_regression_dataset(make_config, color_dataset):
    with pytest.raises(InputError, match="Give them to learn"):
        ContinualLearner(make_config(regression_dataset="checks")).train(color_dataset)


def test_mislabeled_images_are_listed_outside_the_task(learner):
    for index in range(2):
        shutil.copy(f"checks/green/{index}.png", f"new/violet/green-{index}.png")
    learner.learn("new", holdout_fraction=0.01)
    issues = read_json("run/label_issues/task-2.json")["images"]
    assert sorted((Path(issue["path"]).name, issue["label"], issue["predicted_label"]) for issue in issues) == [
        (f"green-{index}.png", "violet", "green") for index in range(2)
    ]
    assert not any(b"green-0" in content for content in tiny.read_files("run/task-2").values())


def test_predict_gives_the_pipelines_top_classes_and_flags_unknown_images(learner, capsys):
    paths = [*list_images("checks"), *list_images("new/deep blue")]
    main(["predict", "--model_name_or_path", "run/task-1", "--top_k", "9", "--use_cpu", *paths])
    lines = list(map(json.loads, capsys.readouterr().out.splitlines()))
    assert sum(line["is_unknown"] for line in lines[:40]) <= 6 and all(line["is_unknown"] for line in lines[40:])
    expected = pipeline("image-classification", "run/task-1", device="cpu")(paths[-1])
    assert lines[-1]["top_k"] == [pytest.approx(entry, abs=1e-4) for entry in expected]
    (prediction,) = learner.predict(paths[0], top_k=2)
    assert len(prediction["top_k"]) == 2 and "top_k" not in learner.predict(paths[0])[0]
    assert prediction["unknown_score"] == pytest.approx(lines[0]["unknown_score"], abs=1e-3)
    learner.edit("run", remove=["007"])
    assert learner.predict(paths[0])[0]["is_unknown"] and not prediction["is_unknown"]
    with pytest.raises(InputError, match="top_k=0"):
        learner.predict(paths[0], top_k=0)


def test_confusions_and_calibration_error_equal_their_definitions():
    rng = np.random.default_rng(0)
    labels, predictions = rng.integers(4, size=(2, 200))
    matrix = confusion_matrix(labels, predictions)
    confusions = find_confusions(predictions, labels, "0123", max_count=3)
    assert [entry.image_count for entry in confusions] == sorted(matrix[~np.eye(4, dtype=bool)], reverse=True)[:3]
    row = matrix[int(confusions[0].label)]
    assert confusions[0].share == pytest.approx(100 * row[int(confusions[0].predicted_label)] / row.sum())
    bins = compute_reliability(np.array([1, 0.9, 0.55, 0.55]), np.array([True, False, True, True]))
    assert compute_calibration_error(bins) == pytest.approx((0.95 - 0.5) / 2 + (1 - 0.55) / 2)


def test_foreign_classifier_keeps_its_logits_and_gains_classes(learner):
    # The colors' LDA logits are in the thousands. Those of a head that was trained by cross-entropy are about ten.
    with torch.no_grad():
        for weight in learner.model.head.parameters():
            weight /= 500
    Path("foreign").mkdir()
    learner.model.save(Path("foreign"))
    expected = compute_logits(learner)
    shutil.copytree("checks/red", "new/red")
    flags = "--dataset_name new --output_dir extended --reference_dataset old --regression_dataset checks"
    for _ in range(2):  # The second command finds the run complete.
        main(f"learn --model_name_or_path foreign {flags} --max_accuracy_drop 5".split())
    assert [path.name for path in Path("extended").glob("task-*")] == ["task-1"]

    extended = load_learner("extended/task-1")
    tiny.write_class_directories("more", ["[bold]écru"], 20)
    with pytest.raises(InputError, match="Set reference_dataset again"):
        extended.learn("more", output_dir="extended")
    extended.learn("more", output_dir="extended", reference_dataset="old")
    with pytest.raises(InputError, match="'red' is a class of the original checkpoint"):
        extended.edit("extended", merge={"x": ["red", "violet"]})
    extended.edit("extended", remove=["007"], merge={"cold": ["deep blue", "violet"]})
    model = AutoModelForImageClassification.from_pretrained("extended/task-3")
    assert list(model.config.id2label.values()) == [*OLD_NAMES[1:], "cold", "[bold]écru"]
    torch.testing.assert_close(model(PIXELS).logits[:, :3], expected[:, 1:], atol=1e-3, rtol=1e-4)
    tiny.write_class_directories("queries", ["deep blue", "violet", "[bold]écru"], 10, seed=9)
    predictions = extended.predict(list_images("queries"))
    labels = np.array([prediction["label"] for prediction in predictions])
    assert (labels == np.repeat(["[bold]écru", "cold", "cold"], 10)).mean() >= 0.9
    assert predictions[0]["is_unknown"] is None and extended.evaluate("checks")["accuracy"] >= 95


def test_reference_images_of_a_renamed_added_class_are_skipped(learner, checkpoints):
    extended = load_learner(checkpoints["vit"])
    extended.learn("new", output_dir="extended")
    extended.edit("extended", rename={"violet": "purple"})
    with pytest.raises(InputError, match="It has 0 images outside the added classes"):
        extended.learn("bad", reference_dataset="new")


def test_reference_images_need_no_labels(learner, checkpoints):
    Path("flat").mkdir()
    for index, path in enumerate(list_images("checks")):
        shutil.copy(path, f"flat/{index:02}.png")
    unlabeled = Dataset.from_dict({"image": list_images("flat")}).cast_column("image", Image())
    logits = []
    for index, reference in enumerate(["checks", "flat", Path("flat"), unlabeled]):
        extended = load_learner(checkpoints["vit"])
        extended.learn("new", output_dir=f"extended-{index}", reference_dataset=reference)
        assert extended.method.head_fit.extension.has_reference
        logits.append(compute_logits(extended))
    torch.testing.assert_close(logits[1:], logits[:1] * 3)


def test_skipped_images_of_an_original_class_are_not_recorded_as_trained(learner, checkpoints, caplog):
    shutil.copytree("old/red", "new/LABEL_0")
    shutil.copytree("old/red", "original/LABEL_0")
    extended = load_learner(checkpoints["vit"])
    extended.learn("new", output_dir="extended")
    caplog.clear()
    extended.evaluate("original")
    assert "has trained on" not in caplog.text
    extended.edit("extended", remove=["LABEL_0"])
    extended.learn("new")
    assert extended.model.class_names[-1] == "LABEL_0"


@pytest.mark.parametrize("reference_dataset", [None, "old"])
def test_extension_without_old_images_warns(learner, checkpoints, caplog, reference_dataset):
    load_learner(checkpoints["vit"]).learn("new", output_dir="extended", reference_dataset=reference_dataset)
    assert ("Set reference_dataset to 30 or more" in caplog.text) == (reference_dataset is None)


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_import_keeps_the_head_of_each_family(checkpoints, family):
    expected = AutoModelForImageClassification.from_pretrained(checkpoints[family])(PIXELS).logits
    torch.testing.assert_close(compute_logits(load_learner(checkpoints[family])), expected)


def test_import_distinguishes_repeated_names_and_rejects_what_it_cannot_keep(tmp_path, checkpoints):
    path = tiny.save_checkpoint("vit", tmp_path / "repeated", id2label={0: "crane", 1: "owl", 2: "crane"})
    assert load_learner(path).model.class_names == ["crane", "owl", "crane (2)"]
    with pytest.raises(InputError, match="3 or more training images"):
        load_learner(path).learn(tiny.make_color_dataset(2, 1))
    with pytest.raises(InputError, match="method='icarl' cannot keep the classes"):
        ContinualLearner.from_pretrained(path, memory_size=10)
    with pytest.raises(InputError, match="not a single-label classifier"):
        load_learner(tiny.save_checkpoint("vit", tmp_path / "multi", problem_type="multi_label_classification"))
    tiny.make_network().base_model.save_pretrained(path)
    with pytest.raises(InputError, match="has no classification head"):
        load_learner(path)
