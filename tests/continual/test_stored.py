"""Tasks and interrupted runs that earlier releases saved must open, predict the same, resume and learn on.

`tests/stored/generate.py` describes the `release-*.tar.xz` archives. Release 0.1.0 wrote format version 1, and 0.2.0
and 0.5.0 version 2, 0.7.0 version 4, 0.9.1 version 5, and 0.12.0 version 6. The `format-N` directories contain second
tasks, whose state spans several.
"""

import json
import shutil
import tarfile
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from hf_cflat import ContinualConfig, ContinualLearner, InputError
from hf_cflat.continual.saved_task import SavedTask
from hf_cflat.methods import METHODS, class_statistics, slca
from tests import tiny

pytestmark = pytest.mark.oldest

STORED = Path(__file__).parents[1] / "stored"
TASKS = sorted(str(path.relative_to(STORED)) for path in STORED.glob("format-?/*") if path.is_dir())
ARCHIVES = {path.name.removeprefix("release-").removesuffix(".tar.xz"): path for path in STORED.glob("release-*")}
# The behavior of releases that did not have these settings yet.
IMPLICIT_RULE_SETTINGS = {"max_passes": 4, "lean": 0, "plain_steps": 0, "min_steps": 0}
METHODS_AFTER_THE_STORED_RELEASES = (
    "aper",
    "coda_prompt",
    "derpp",
    "dualprompt",
    "ewc",
    "fecam",
    "lwf",
    "multilayer_lda",
)


def list_cases():
    cases = []
    for release, path in ARCHIVES.items():
        with tarfile.open(path) as archive:
            cases += [f"{release}/{Path(name).parent.name}" for name in archive.getnames() if "/case.json" in name]
    return sorted(cases)


CASES = list_cases()
CASES_WITH_A_TASK = [name for name in CASES if not name.endswith("first-task")]


@pytest.fixture(scope="module")
def extracted_releases(tmp_path_factory):
    root = tmp_path_factory.mktemp("releases")
    for release, path in ARCHIVES.items():
        shutil.unpack_archive(path, root / release, filter="data")
    return root


class StoredCase:
    """A private copy of one interrupted run, with the description and the expected tensors from its release."""

    def __init__(self, release, directory):
        self.release = release
        self.description = json.loads((directory / "case.json").read_bytes())
        self.expected = load_file(directory / "expected.safetensors")
        self.run_directory = directory / "run"

    def repeat_command(self, callbacks=(), **changes):
        if self.description["learn_settings"] is None:
            learner = ContinualLearner(ContinualConfig(**self.description["settings"] | changes), callbacks)
            return learner, learner.train()
        learner = ContinualLearner.from_pretrained(self.run_directory / "task-0", use_cpu=True)
        learner.callbacks = list(callbacks)
        return learner, learner.learn(output_dir=str(self.run_directory), **self.description["learn_settings"])

    def assert_expected_logits(self, model, task_index):
        logits = model.eval()(self.expected["pixel_values"]).logits
        torch.testing.assert_close(logits, self.expected[f"task-{task_index}.logits"], atol=1e-4, rtol=1e-4)


@pytest.fixture
def case(request, extracted_releases, tmp_path, monkeypatch):
    release, name = request.param.split("/")
    for directory in ("models", "data"):
        (tmp_path / directory).symlink_to(extracted_releases / release / directory)
    shutil.copytree(extracted_releases / release / "cases" / name, tmp_path / "cases" / name)
    monkeypatch.chdir(tmp_path)
    return StoredCase(release, Path("cases", name))


def assert_turbo_acted(learner):
    """SimpleCIL never trains, and RanPAC trains only in the first task."""
    counts = learner.history[-1].counts
    if learner.args.method in ("simplecil", "ranpac"):
        assert counts.steps == 0
    else:
        assert counts.anchors + counts.shortcuts > 0


def test_every_released_method_has_a_stored_run():
    released_methods = METHODS.keys() - set(METHODS_AFTER_THE_STORED_RELEASES)
    assert {name.partition("/")[2] for name in CASES} >= {f"{name}-vit" for name in released_methods}


@pytest.mark.parametrize("case", CASES, indirect=True)
def test_an_interrupted_run_resumes_to_the_weights_of_its_release(case, monkeypatch):
    if case.release == "0.1.0":  # Its SLCA did not scale up a small head for the alignment.
        monkeypatch.setattr(slca, "MIN_LOGIT_NORM", 0)
    if case.release == "0.9.1":  # Its head had no offset for the drift error.
        monkeypatch.setattr(class_statistics, "DRIFT_OFFSET_PER_FEATURE", 0)
    manifest = json.loads((case.run_directory / "run.json").read_bytes())
    stored_settings = IMPLICIT_RULE_SETTINGS | manifest.get("settings", manifest)
    recorder = tiny.StartStepRecorder()
    learner, results = case.repeat_command([recorder])

    checkpoint = case.description["checkpoint"]
    assert recorder.steps[:1] == ([int(checkpoint.rpartition("-")[2])] if checkpoint else [])
    for name in ("method", "reuse_scale", *IMPLICIT_RULE_SETTINGS):
        assert results["config"][name] == stored_settings[name], name
    assert [record.counts.model_dump() for record in learner.history] == case.description["counts"]
    case.assert_expected_logits(learner.model, 1)
    weights = torch.cat([weight.flatten() for weight in learner.model.parameters()]).sort().values
    # The data loader of 0.1.0 drew from the global generator, so EASE's adapters had other dropout masks (5e-4 apart).
    tolerance = 1e-3 if (case.release, learner.args.method) == ("0.1.0", "ease") else 1e-4
    torch.testing.assert_close(weights, case.expected["task-1.sorted_weights"], atol=tolerance, rtol=1e-4)


@pytest.mark.parametrize(
    "case", ["0.1.0/l2p-vit", "0.2.0/l2p-vit", "0.5.0/long-finetune", "0.5.0/long-replay"], indirect=True
)
def test_turbo_acts_after_the_checkpoint(case):
    """The test above compares the step counts, so it covers the gates, the caches and the lean in these runs."""
    state = load_file(case.run_directory.parent / case.description["checkpoint"] / "cflat_state.safetensors")
    counts = case.description["counts"][1]
    assert counts["anchors"] + counts["shortcuts"] > state["counts.anchors"] + state["counts.shortcuts"] > 0


@pytest.mark.parametrize("case", ["0.1.0/icarl-vit"], indirect=True)
def test_an_interrupted_run_rejects_a_changed_setting_that_its_release_lacked(case):
    with pytest.raises(InputError, match=r"lean=0(\.0)?, not 1"):
        case.repeat_command(lean=1)


@pytest.mark.parametrize("case", ["0.7.0/icarl-vit"], indirect=True)
def test_a_run_from_before_top5_keeps_its_protocol_and_measures_only_later_tasks(case):
    with pytest.raises(InputError, match="first_task_classes=None, not 2"):
        case.repeat_command(first_task_classes=2)
    with pytest.raises(InputError, match="coupled_weight_decay=False, not True"):
        case.repeat_command(coupled_weight_decay=True)
    _, results = case.repeat_command()
    assert (results["top5_accuracies"], results["average_top5_accuracy"]) == ([None, 100], None)


@pytest.mark.parametrize("case", CASES_WITH_A_TASK, indirect=True)
def test_a_first_task_predicts_the_same_and_learns_on(case):
    learner = ContinualLearner.from_pretrained(case.run_directory / "task-0", use_cpu=True, disable_tqdm=True)
    case.assert_expected_logits(learner.model, 0)
    first_names = case.description["class_names"][0]
    assert learner.model.class_names == first_names

    new_classes = tiny.write_class_directories(Path("new"), ["violet", "007"], 5)
    learner.learn(new_classes, output_dir="next", max_steps=3, min_steps=0)
    assert learner.model.class_names == [*first_names, "007", "violet"]
    assert learner.args.method == case.description["method"]
    assert_turbo_acted(learner)


@pytest.mark.parametrize("name", TASKS)
def test_a_second_task_predicts_the_same_and_learns_on(name, tmp_path):
    directory = STORED / name
    expected = json.loads((directory.parent / "expected.json").read_bytes())[directory.name]
    learner = ContinualLearner.from_pretrained(directory, use_cpu=True, output_dir=str(tmp_path / "run"))
    logits = learner.model(torch.linspace(-1, 1, 3 * 32 * 32).view(1, 3, 32, 32)).logits[0]
    assert learner.model.class_names == expected["class_names"] and len(learner.history) == 2
    assert logits.tolist() == pytest.approx(expected["logits"], abs=1e-4)

    new_classes = tiny.write_class_directories(tmp_path / "new", ["violet", "red"], 5)
    (tmp_path / "new/red").rename(tmp_path / "new/crimson")
    results = learner.learn(new_classes, memory_size=16, max_steps=3)
    assert results["config"]["class_order"] == [*expected["class_names"], "crimson", "violet"]
    assert len(results["accuracy_matrix"][-1]) == 3 and results["config"]["lean"] == 0
    assert_turbo_acted(learner)


def test_a_simplecil_class_without_its_sum_takes_no_more_images(tmp_path):
    learner = ContinualLearner.from_pretrained(STORED / "format-1-runs/simplecil", output_dir=str(tmp_path / "run"))
    old_rows = learner.model.head.weight.clone()
    with pytest.raises(InputError, match="'red' was saved without class_sums"):
        learner.learn(tiny.write_class_directories(tmp_path / "known", ["red"]))
    learner.learn(tiny.write_class_directories(tmp_path / "new", ["violet"]))
    assert learner.model.head.weight[:4].equal(old_rows)


@pytest.mark.parametrize("case", ["0.1.0/ranpac-vit"], indirect=True)
def test_a_ranpac_task_without_its_penalty_recovers_it_from_the_head(case):
    assert "penalty" not in load_file(case.run_directory / "task-0/ridge_statistics.safetensors")
    method = ContinualLearner.from_pretrained(case.run_directory / "task-0", use_cpu=True).method
    regularized_gram = method.gram + method.penalty * torch.eye(len(method.gram))
    weights = torch.linalg.solve(regularized_gram, method.correlation).T.float()
    torch.testing.assert_close(weights, method.model.head.weight, atol=0, rtol=1e-2)


def test_a_run_with_augmentation_resumes_from_its_checkpoint(tmp_path, monkeypatch):
    """Its random crops depend on the release, so the weights are not compared."""
    monkeypatch.chdir(shutil.copytree(STORED / "format-1-runs", tmp_path / "copy"))
    saved = json.loads(Path("stopped/run.json").read_bytes())
    names = ("model_name_or_path", "num_tasks", "num_train_epochs", "per_device_train_batch_size", "learning_rate")
    settings = {name: saved[name] for name in (*names, "optim", "memory_size", "bf16")}
    recorder = tiny.StartStepRecorder()
    for _ in range(2):  # The second call finds the run complete.
        args = ContinualConfig("stopped", dataset_name="data", use_cpu=True, **settings)
        results = ContinualLearner(args, [recorder]).train()
        assert recorder.steps == [2] and results["tasks"][1]["steps"] == 6 and results["config"]["lean"] == 0


def test_no_image_of_a_class_with_the_old_holdout_is_scored(tmp_path):
    learner = ContinualLearner.from_pretrained(STORED / "format-2/simplecil", output_dir=str(tmp_path / "run"))
    known_name = learner.model.class_names[0]
    for seed in range(2):  # The second call starts from a task of the current format.
        data = tiny.write_class_directories(tmp_path / str(seed), [known_name, "violet"], 20, seed)
        accuracies = learner.learn(data)["class_accuracies"][-1]
        assert accuracies[0] is None and accuracies[-1] is not None


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("format-1/icarl", "c85722869a08ac50eb64574f8e7d0bc9bbef749126d642773e956f5980add09c"),
        ("format-2/icarl", "33d8b7ba3185b8cce344e35f9d8614723f9227723479fa66b93bd5bed72011f4"),
        ("format-3/damped_lda", "856cc0b69fd819f87a44ffd4035bc6969b69b4313ecdce94441fdc92c562fd28"),
        ("format-4/damped_lda", "2f5982e8fab4b6e0d17794e71cd4abecc1fb1c857df7604acc92bf0b293a1b5d"),
        ("format-5/multilayer_lda", "6b5e9a0d0525aee1be8aef67d82d6a3ed6b57630d43e0deb6b26b7255715c899"),
        ("format-4-edits/extended", "262d5db6d6a84e25f9b6bc70efaa0822b0d1688dd83b562439fe6af8a41d2349"),
    ],
)
def test_a_task_keeps_the_digest_that_its_release_gave_it(name, expected):
    assert SavedTask.read(STORED / name).digest == expected


def test_an_extended_and_edited_task_predicts_the_same_and_learns_on(tmp_path):
    expected = json.loads((STORED / "format-4-edits/expected.json").read_bytes())["extended"]
    learner = ContinualLearner.from_pretrained(STORED / "format-4-edits/extended", use_cpu=True)
    pixel_values = torch.linspace(-1, 1, 3 * 32 * 32).view(1, 3, 32, 32)
    assert learner.model(pixel_values).logits[0].tolist() == pytest.approx(expected["logits"], abs=1e-4)
    new_classes = tiny.write_class_directories(tmp_path / "new", ["violet"])
    reference = tiny.write_class_directories(tmp_path / "old", ["007"], 30)
    learner.learn(new_classes, output_dir=str(tmp_path / "run"), reference_dataset=reference)
    assert learner.model.class_names == [*expected["class_names"], "violet"]
    assert learner.model(pixel_values).logits[0, :2].tolist() == pytest.approx(expected["logits"][:2], abs=1e-4)


def test_a_task_of_version_3_can_be_edited_and_is_calibrated_by_its_next_task(tmp_path):
    learner = ContinualLearner.from_pretrained(STORED / "format-3/damped_lda", use_cpu=True)
    learner.edit(tmp_path / "run", merge={"warm": ["red", "a|b"]})
    new_classes = tiny.write_class_directories(tmp_path / "new", ["violet"])
    assert learner.predict(f"{new_classes}/violet/0.png")[0]["unknown_score"] is None
    learner.learn(new_classes)
    assert 0 <= learner.predict(f"{new_classes}/violet/0.png")[0]["unknown_score"] <= 1


def test_a_task_of_version_5_gets_drift_errors_that_give_its_stored_head():
    method = ContinualLearner.from_pretrained(STORED / "format-5/damped_lda", use_cpu=True).method
    head = method.model.head.weight, method.model.head.bias
    assert method.statistics.drift_errors.tolist() == [0] * 4
    torch.testing.assert_close(method.head_fit.solve_head(head, method.statistics), head, atol=1e-2, rtol=1e-3)
