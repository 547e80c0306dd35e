"""The test and validation holdouts, and the exclusion of trained images from every score."""

import io

import datasets
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from hf_cflat.data import (
    DataConfig,
    TaskSplitConfig,
    read_test,
    read_train_and_test,
    select_evaluation_sets,
    split_into_tasks,
)
from tests.data.dataset_helpers import get_contents, get_rows, make_dataset, read_rows

# The content and the class of each row. Contents repeat, within and across classes.
ROWS = st.lists(st.tuples(st.integers(0, 30).map(str), st.sampled_from("abc")), min_size=1, max_size=30)
FRACTIONS = st.floats(0.05, 0.95)
SEEDS = st.integers(0, 2**32 - 1)


def make_dataset_from_rows(rows):
    return make_dataset([label for _, label in rows], [content for content, _ in rows])


def read_task(dataset, seed=0, trained_hashes=None, known=(), **options):
    splits = read_train_and_test(
        dataset, DataConfig(**options), seed, trained_hashes, known if trained_hashes is None else ()
    )
    (task,) = split_into_tasks(*splits, TaskSplitConfig(), known)
    return task


@settings(max_examples=15)
@given(ROWS, FRACTIONS, SEEDS)
def test_copies_stay_on_one_side_and_every_class_trains(rows, fraction, seed):
    train, test = read_rows(make_dataset_from_rows(rows), seed, holdout_fraction=fraction)
    assert sorted(train + test) == sorted(rows)
    assert not dict(train).keys() & dict(test).keys()
    assert {label for _, label in train} == {label for _, label in rows}
    assert read_rows(make_dataset_from_rows(rows[::-1]), seed, holdout_fraction=fraction) == [train[::-1], test[::-1]]


@settings(max_examples=15)
@given(st.integers(2, 8), FRACTIONS, SEEDS)
def test_new_class_with_two_images_is_tested(image_count, fraction, seed):
    train, test = read_rows(make_dataset(["a"] * image_count), seed, holdout_fraction=fraction)
    assert train and test


@settings(max_examples=15)
@given(ROWS, ROWS, FRACTIONS, FRACTIONS, SEEDS, st.sampled_from([0, 0.3]))
def test_later_dataset_never_scores_a_recorded_image(
    first_rows, later_rows, fraction, later_fraction, seed, validation
):
    first = read_task(make_dataset_from_rows(first_rows), holdout_fraction=fraction)
    options = {"holdout_fraction": later_fraction, "validation_fraction": validation}
    dataset = make_dataset_from_rows(later_rows)
    later = read_task(dataset, seed, first.train_hashes, first.class_names, **options)
    assert not set(get_contents(later.test)) & {*get_contents(first.train), *get_contents(later.train)}

    # A rerun knows the hashes of its own result, and must plan the same task.
    all_hashes = np.union1d(first.train_hashes, later.train_hashes)
    rerun = read_task(dataset, seed, all_hashes, first.class_names, **options)
    assert get_contents(rerun.test) == get_contents(later.test)


@settings(max_examples=15)
@given(st.sets(st.integers(0, 120), min_size=1), SEEDS)
def test_known_class_never_scores_a_trained_image_without_a_record(later_indices, seed):
    first = read_task(make_dataset(["a"] * 60), seed)
    later_dataset = make_dataset(["A"] * len(later_indices), [f"a-{index}" for index in later_indices])
    later = read_task(later_dataset, seed, known=first.class_names)
    assert not set(get_contents(later.test)) & set(get_contents(first.train))


def test_holdouts_have_the_expected_size_and_are_independent():
    dataset = make_dataset(["a"] * 2000, list(map(str, range(2000))))
    train, test = read_rows(dataset)
    fitted, validation = read_rows(dataset, validation_fraction=0.2)
    assert sorted(fitted + validation) == sorted(train)
    # Four standard deviations of a binomial count.
    assert len(test) == pytest.approx(400, abs=72) and len(validation) == pytest.approx(0.2 * len(train), abs=64)
    assert len(set(test) & set(read_rows(dataset, seed=1)[1])) == pytest.approx(0.2 * len(test), abs=32)
    assert read_rows(dataset, seed=1, holdout_seed=0) == [train, test]


def test_validation_images_come_from_the_given_training_split():
    train = make_dataset(["a"] * 20)
    fitted, validation = read_rows({"train": train, "test": make_dataset(["a"], ["test"])}, validation_fraction=0.5)
    assert validation and sorted(fitted + validation) == sorted((f"a-{index}", "a") for index in range(20))


@pytest.mark.parametrize("formats", [("JPEG", "JPEG"), ("PNG", "PNG"), ("PNG", "BMP")])
def test_copies_with_other_metadata_stay_on_one_side(formats):
    exif = Image.Exif()
    exif[271] = "Camera"
    files = []
    for pixels in np.random.default_rng(0).integers(0, 256, (30, 8, 8, 3), dtype=np.uint8):
        for image_format, options in zip(formats, ({"exif": exif}, {}), strict=True):
            Image.fromarray(pixels).save(file := io.BytesIO(), image_format, **options)
            files.append(file.getvalue())
    assert len(set(files)) == 60
    splits = read_train_and_test(make_dataset(["a", "b"] * 30, files), DataConfig(), 0)
    train, test = ({files.index(file) // 2 for file in part.images.encoded(range(len(part.images)))} for part in splits)
    assert test and not train & test


def test_image_in_both_given_splits_is_not_scored(caplog):
    dataset = {"train": make_dataset(["a", "b"], ["1", "2"]), "test": make_dataset(["b", "b", "a"], ["1", "3", "4"])}
    tasks = split_into_tasks(*read_train_and_test(dataset, DataConfig(), 0), TaskSplitConfig(2, shuffle_classes=False))
    assert [get_contents(task.test) for task in tasks] == [["4"], ["3"]]
    assert "1 of 3 test images are training images too" in caplog.text
    assert len(read_task(dataset, holdout_strategy="index").test) == 3
    trained_hashes = tasks[0].train_hashes
    assert get_rows(read_test(dataset, DataConfig(), trained_hashes)) == [("3", "b"), ("4", "a")]
    assert get_rows(read_test(dataset["test"], DataConfig(), trained_hashes)) == [("3", "b"), ("4", "a")]
    assert len(read_test(dataset["test"], DataConfig(eval_split_name="train"), trained_hashes).images) == 3
    assert "not a test accuracy" in caplog.messages[-1]

    later = {"train": make_dataset(["c"], ["5"]), "test": make_dataset(["a", "a", "a"], ["1", "5", "6"])}
    train, test = read_train_and_test(later, DataConfig(), 0, trained_hashes)
    tasks = split_into_tasks(train, test, TaskSplitConfig(), ["a"], 1)
    evaluation_sets = select_evaluation_sets(test, [(["a"], [])], tasks, TaskSplitConfig())
    assert list(map(get_contents, evaluation_sets.images_by_task)) == [["6"], []]


def test_index_strategy_equals_release_0_5():
    dataset = make_dataset(["a", "b"] * 10)
    expected_test = ["a-2", "b-2", "b-3", "a-4"]
    expected_validation = ["a-3", "b-4", "b-5", "a-6"]
    for options, expected in [({}, expected_test), ({"validation_fraction": 0.25}, expected_validation)]:
        assert list(dict(read_rows(dataset, 1993, holdout_strategy="index", **options)[1])) == expected


def test_holdout_size_and_untested_classes_are_logged(caplog):
    _, test = read_rows(make_dataset(["cat"] * 10 + ["owl"]))
    (message,) = caplog.messages
    assert f"{len(test)} of its 11 images are held out" in message and "for testing: 1" in message


@pytest.mark.parametrize(
    ("values", "feature", "names"),
    [
        ([10, 9], None, ["9", "10"]),
        (["10", "9"], None, ["9", "10"]),
        (["photo", "art"], None, ["art", "photo"]),
        ([1, 0], datasets.ClassLabel(names=["photo", "art"]), ["photo", "art"]),
    ],
)
def test_domains_are_ordered_and_every_stratum_is_tested(values, feature, names):
    dataset = make_dataset([0] * 10 + [1] * 10).add_column("domain", values * 10, feature=feature)
    dataset = dataset.rename_column("label", "kind").cast_column("kind", datasets.ClassLabel(names=["cat", "dog"]))
    config = DataConfig(task_column="domain", label_column_name=None if feature else "kind")
    train, test = read_train_and_test(dataset, config, 0)
    assert (train.class_names, train.domain_names, test.domain_names) == (["cat", "dog"], names, names)
    assert set(zip(test.images.labels, test.domains, strict=True)) == {(0, 0), (0, 1), (1, 0), (1, 1)}
    assert train.domains.tolist() == [1 - int(content[-1]) % 2 for content, _ in get_rows(train)]
    assert read_test(dataset.remove_columns("domain"), config).domains is None
