"""Matching of class names, and labels that are not classes."""

import re
import unicodedata

import datasets
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from hf_cflat import InputError
from hf_cflat.data import DataConfig, TaskSplitConfig, read_test, read_train_and_test, split_into_tasks
from tests.data.dataset_helpers import get_contents, make_dataset, read_all_rows, read_rows

NAMES = ["barn owl", "école", "straße", "watch", "tv2"]
RESPELLINGS = [
    str.upper,
    str.title,
    lambda name: f" {name}\t",
    lambda name: name.replace(" ", " \u00a0"),
    lambda name: name.replace("n o", "n_o"),
    lambda name: name.replace("n o", "n-o"),
    lambda name: re.sub("ch$", "ch.", name),
    lambda name: f"\ufeff{name}\u200b",
    lambda name: unicodedata.normalize("NFD", name),
    lambda name: name.replace("2", "２").replace("w", "ｗ"),
]


@st.composite
def respelled_names(draw):
    spellings = list(NAMES)
    for respell in draw(st.lists(st.sampled_from(RESPELLINGS), min_size=1, max_size=3)):
        spellings = list(map(respell, spellings))
    return spellings


def read_task(train, test, known=(), **options):
    splits = read_train_and_test({"train": train, "test": test}, DataConfig(**options), seed=0)
    (task,) = split_into_tasks(*splits, TaskSplitConfig(), known)
    return task


def get_named_rows(images, class_names):
    return dict(zip(get_contents(images), (class_names[label] for label in images.labels), strict=True))


@settings(max_examples=15)
@given(respelled_names(), respelled_names())
def test_respelled_names_match_in_learn_in_evaluate_and_between_splits(train_names, test_names):
    train, test = make_dataset(train_names, NAMES), make_dataset(test_names, [f"test {name}" for name in NAMES])
    task = read_task(train, test, known=NAMES)
    assert task.class_names == [] and task.train.labels.tolist() == task.test.labels.tolist() == [0, 1, 2, 3, 4]
    assert read_test(test, DataConfig()).relabel(NAMES).labels.tolist() == [0, 1, 2, 3, 4]
    task = read_task(train, test)
    assert len(task.class_names) == 5 and task.train.labels.tolist() == task.test.labels.tolist()


def test_variants_in_one_split_merge_under_the_most_frequent_spelling(caplog):
    test = make_dataset(["dog"], ["test"])
    task = read_task(make_dataset(["dog", "dog", "Dog", "cat ", "1", "1", "1.0"]), test)
    assert task.class_names == read_task(make_dataset(["dog", "cat", "1"]), test).class_names
    assert get_named_rows(task.train, task.class_names)["Dog-0"] == "dog"
    assert "'Dog -> dog'" in caplog.text and "exact_class_names" in caplog.text


def test_single_letters_keep_their_case_where_both_cases_occur():
    dataset = make_dataset(["A", "a", "b"])
    assert sorted(read_task(dataset, dataset).class_names) == ["A", "a", "b"]
    assert sorted(read_task(dataset, dataset, known=["A", "B"]).class_names) == ["a", "b"]
    assert read_task(make_dataset(["b"]), make_dataset(["b"]), known=["A", "B"]).known_labels == (1,)


def test_model_with_equivalent_names_matches_exactly():
    known, dataset = ["cat", "Cat", "cat "], make_dataset(["Cat", "cat ", "cat"])
    assert read_task(dataset, dataset, known).train.labels.tolist() == [1, 2, 0]
    assert read_test(dataset, DataConfig()).relabel(known).labels.tolist() == [1, 2, 0]
    with pytest.raises(InputError, match="'CAT' could be 'cat' or 'Cat'"):
        read_task(make_dataset(["CAT"]), dataset, known)


def test_exact_class_names_takes_every_label_literally():
    names = ["-1", "Cat", "cat", "cat ", "cat,dog"]
    dataset = make_dataset(names)
    assert sorted(read_task(dataset, dataset, known=["CAT"], exact_class_names=True).class_names) == names


@pytest.mark.parametrize(
    ("labels", "feature"),
    [
        ([0, 1, -1], None),
        ([0, 1, None], None),
        ([0, 1, -1], datasets.ClassLabel(names=["0", "1"])),
        *((["0", "1", missing], None) for missing in ("-1", "-1.0", "", "NaN", "#N/A", "Unlabeled")),
    ],
)
def test_unlabeled_rows_are_skipped(labels, feature, caplog):
    dataset = make_dataset(labels)
    assert read_all_rows(dataset.cast_column("label", feature) if feature else dataset) == {"0-0": "0", "1-0": "1"}
    assert "Skipped 1 of 3 images" in caplog.text


@pytest.mark.parametrize(
    "test", [make_dataset([-1, -1]), make_dataset([None]), make_dataset([0]).remove_columns("label")]
)
def test_unlabeled_test_split_is_skipped(test):
    train = make_dataset([0, 0, 1, 1])
    assert read_rows({"train": train, "test": test}) == read_rows(train)
    assert read_all_rows({"train": train, "test": test}) == read_all_rows(train)
    assert read_rows({"train": train, "test": test, "val": make_dataset([1], ["val"])})[1] == [("val", "1")]


@pytest.mark.parametrize(
    ("labels", "cause"),
    [
        ([-1, 1], "-1 could be a class"),
        ([-2, -1, 0], "-1 could be a class"),
        ([0, 1, -100], "-100 could be a class"),
        (["0.0", "1.0", "nan"], "nan could be a class"),
        (["0", "1", "NA"], "NA could be a class"),
        (["0", "1", "1,0"], "several labels"),
        *(
            (["cat", "dog", compound], "several labels")
            for compound in ("cat dog", "Cat|owl", "dog/cat", "cat and dog", "[cat, dog]", "('cat', 'dog')")
        ),
    ],
)
def test_ambiguous_labels_name_exact_class_names(labels, cause):
    with pytest.raises(InputError, match=f"{cause}.*exact_class_names"):
        read_rows(make_dataset(labels))


def test_signs_and_ranges_distinguish_classes():
    dataset = make_dataset(["A", "A-", "A+", "1-2", "1_2", "-3", "3"])
    assert len(read_task(dataset, dataset).class_names) == 7


def test_names_with_separators_are_not_compound():
    names = ["barn owl", "owl", "tench, Tinca tinca", "a|b", "black and white"]
    assert list(read_all_rows(make_dataset(names)).values()) == names
