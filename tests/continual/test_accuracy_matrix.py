"""Which test images each accuracy covers. The model classifies by color, so it fails only on mislabeled images."""

import datasets
import numpy as np
import pytest

from hf_cflat import ContinualLearner
from tests import tiny


@pytest.fixture
def make_split():
    """Returns a function that takes (label, domain, correctly labeled count, mislabeled count) tuples."""
    rng = np.random.default_rng(0)

    def make_split(*groups):
        rows = [
            {"image": tiny.make_noisy_image(tiny.COLORS[color], rng), "label": label, "site": domain}
            for label, domain, count, mislabeled_count in groups
            for color in [label] * count + ["green" if label == "red" else "red"] * mislabeled_count
        ]
        return datasets.Dataset.from_list(rows)

    return make_split


@pytest.fixture
def make_learner(make_config, scaled_init_vit_path):
    settings = {"method": "simplecil", "num_tasks": None, "model_name_or_path": scaled_init_vit_path}
    return lambda **changes: ContinualLearner(make_config(**settings | changes))


def test_known_classes_do_not_count_toward_a_task_with_new_ones(make_learner, make_split):
    test = make_split(("red", "", 4, 0), ("green", "", 4, 0), ("deep blue", "", 2, 2), ("007", "", 4, 0))

    def make_data(names, test_count):
        return {"train": make_split(*((name, "", 4, 0) for name in names)), "test": test.select(range(test_count))}

    (learner := make_learner()).train(make_data(["red", "green"], 8))
    learner.learn(make_data(["red", "deep blue"], 12))
    learner.learn(make_data(["green", "deep blue"], 12))
    results = learner.learn(make_data(["007"], 16))
    assert results["accuracy_matrix"] == [[100], [None, 50], [None, None, 75], [100, 50, None, 100]]
    assert results["accuracies"] == pytest.approx([100, 100 * 10 / 12, 100 * 10 / 12, 100 * 14 / 16])
    assert results["forgetting"] == 0


def test_more_images_of_a_known_domain_keep_the_overall_accuracy(make_learner, make_split):
    photos, sketches = ([("red", domain, 4, 0), ("green", domain, 4, 0)] for domain in ("photo", "sketch"))
    test = make_split(("red", "photo", 1, 1), ("green", "photo", 2, 0), *sketches)
    (learner := make_learner(task_column="site")).train({"train": make_split(*photos, *sketches), "test": test})
    results = learner.learn({"train": make_split(*photos), "test": test})
    assert results["accuracy_matrix"][-1] == [None, 100, 75]
    assert results["last_accuracy"] == pytest.approx(100 * 11 / 12) and results["forgetting"] == 0
    assert learner.evaluate(test)["task_accuracies"] == [75, 100, 75]


def test_an_earlier_task_is_not_scored_on_the_holdout_of_new_images(make_learner, make_split):
    (learner := make_learner()).train(make_split(("red", "", 20, 0), ("green", "", 20, 0)))
    results = learner.learn(make_split(("red", "", 20, 10), ("green", "", 20, 10)))
    assert results["accuracy_matrix"][-1] == [None, pytest.approx(results["last_accuracy"])]
    assert results["last_accuracy"] < 100 and results["forgetting"] is None


def test_domains_without_any_test_image_have_null_accuracies(make_learner, make_split):
    results = make_learner(task_column="site").train(make_split(("red", "photo", 1, 0), ("green", "sketch", 1, 0)))
    assert results["accuracy_matrix"] == [[None], [None, None]]


@pytest.mark.parametrize(("is_tested", "expected_last"), [(False, 75), (True, None)], ids=["never", "earlier"])
def test_only_a_domain_that_had_test_images_can_lack_them(make_learner, make_split, is_tested, expected_last):
    photos, sketches = ([("red", domain, 4, 0), ("green", domain, 4, 0)] for domain in ("photo", "sketch"))
    test = make_split(("red", "sketch", 1, 1), ("green", "sketch", 2, 0))
    learner = make_learner(task_column="site")
    learner.train({"train": make_split(*photos), "test": make_split(*photos) if is_tested else test})
    assert learner.learn({"train": make_split(*sketches), "test": test})["last_accuracy"] == expected_last


@pytest.mark.parametrize("mode", ["one run", "two calls", "merged"])
def test_a_class_is_also_scored_in_the_domains_before_its_own(make_learner, make_split, mode):
    groups = [("red", "photo", 4, 0), ("green", "photo", 4, 0), ("deep blue", "sketch", 4, 0)]
    test = make_split(*groups, ("deep blue", "photo", 0, 3), ("deep blue", "unlearned", 0, 5))
    data = {"train": make_split(*groups), "test": test}
    if mode == "two calls":
        (learner := make_learner(task_column="site", task_order=["photo"])).train(data)
        results = learner.learn(data, task_order=["sketch"])
    else:
        results = make_learner(task_column="site", merge_tasks=mode == "merged").train(data)
    assert results["last_accuracy"] == 100 * 12 / 15
    if mode != "merged":
        assert results["accuracy_matrix"] == [[100], [100, 100]] and results["accuracies"][0] == 100


@pytest.mark.parametrize(
    ("change", "expected_accuracy", "expected_forgetting"),
    [("reversed", 100, 0), ("more images", 80, None), ("one relabeled", 87.5, None)],
)
def test_forgetting_is_null_once_the_test_images_change(
    make_learner, make_split, caplog, change, expected_accuracy, expected_forgetting
):
    old_classes, new_class = [("red", "", 4, 0), ("green", "", 4, 0)], ("deep blue", "", 4, 0)
    test = make_split(*old_classes)
    (learner := make_learner()).train({"train": make_split(*old_classes), "test": test})
    changed_test = {
        "reversed": test.select(range(7, -1, -1)),
        "more images": datasets.concatenate_datasets([test, make_split(("red", "", 0, 2))]),
        "one relabeled": test.remove_columns("label").add_column("label", ["red"] * 3 + ["green"] * 5),
    }[change]
    results = learner.learn({"train": make_split(new_class), "test": changed_test})
    assert results["accuracy_matrix"] == [[100], [expected_accuracy, None]]
    assert results["forgetting"] == expected_forgetting
    assert ("the test images of task 0 have changed" in caplog.text) == (expected_forgetting is None)
    results = learner.learn({"train": make_split(("007", "", 4, 0)), "test": changed_test})
    assert results["forgetting"] == expected_forgetting


def test_removing_a_class_is_not_forgetting(make_learner, make_split, tmp_path):
    test = make_split(("red", "", 4, 0), ("green", "", 2, 2), ("deep blue", "", 4, 0))
    train = make_split(*((name, "", 4, 0) for name in ("red", "green", "deep blue")))
    (learner := make_learner()).train({"train": train, "test": test})
    learner.edit(tmp_path / "run", remove=["deep blue"])
    results = learner.learn({"train": make_split(("007", "", 4, 0)), "test": test.select(range(8))})
    assert [row[0] for row in results["accuracy_matrix"]] == [pytest.approx(100 * 10 / 12), None, 75]
    assert results["forgetting"] is None


def test_training_on_one_domain_of_a_class_task_is_not_forgetting(make_learner, make_split):
    photos, sketches = ([("red", domain, 4, 0), ("green", domain, 4, 0)] for domain in ("photo", "sketch"))
    test = make_split(*photos, ("red", "sketch", 2, 2), ("green", "sketch", 2, 2))
    (learner := make_learner()).train({"train": make_split(*photos, *sketches), "test": test})
    results = learner.learn({"train": make_split(*photos), "test": test}, task_column="site")
    assert results["accuracy_matrix"] == [[75], [50, 100]] and results["forgetting"] is None


@pytest.mark.parametrize(("sample_limit", "first_accuracy", "last_accuracy"), [(None, 0.8, 12 / 17), (2, 4 / 6, 0.6)])
def test_a_merged_task_keeps_its_domains(make_learner, make_split, sample_limit, first_accuracy, last_accuracy):
    groups = [("red", "photo", 4, 0), ("green", "sketch", 4, 0), ("deep blue", "cartoon", 4, 0)]
    test = make_split(*groups, ("green", "photo", 0, 2), ("deep blue", "photo", 0, 3), ("red", "unlearned", 0, 5))
    data = {"train": make_split(*groups), "test": test}
    settings = {"task_column": "site", "merge_tasks": True, "max_eval_samples_per_class": sample_limit}
    (learner := make_learner(task_order=["photo", "sketch"], **settings)).train(data)
    results = learner.learn(data, task_order=["cartoon"])
    expected = pytest.approx(100 * first_accuracy)
    assert results["accuracy_matrix"] == [[expected], [expected, 100]]
    assert results["forgetting"] == 0 and results["last_accuracy"] == pytest.approx(100 * last_accuracy)
    assert learner.evaluate(test)["task_accuracies"] == [pytest.approx(100 * 8 / 13), 100]


@pytest.mark.parametrize(("domain", "expected_last"), [("photo", 75), ("cartoon", None)], ids=["retrained", "absent"])
def test_a_merged_task_is_not_scored_on_only_some_of_its_domains(make_learner, make_split, domain, expected_last):
    photos, sketches, new = ([("red", name, 4, 0), ("green", name, 4, 0)] for name in ("photo", "sketch", domain))
    test = make_split(*photos, ("red", "sketch", 2, 2), ("green", "sketch", 2, 2))
    learner = make_learner(task_column="site", merge_tasks=True)
    learner.train({"train": make_split(*photos, *sketches), "test": test})
    if domain == "cartoon":
        test = datasets.concatenate_datasets([test.select(range(8)), make_split(*new)])
    results = learner.learn({"train": make_split(*new), "test": test})
    assert results["accuracy_matrix"] == [[75], [None, 100]] and results["last_accuracy"] == expected_last
