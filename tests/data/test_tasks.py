import datasets
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from hf_cflat import InputError
from hf_cflat.data import LabeledImages, Split, TaskSplitConfig, open_image, read_split, split_into_tasks
from tests import tiny


def make_numbered_split(class_count, images_per_class):
    """Return a split in which the content of each "image" is its class name and its row index."""
    labels = list(range(class_count)) * images_per_class
    images = LabeledImages.from_encoded([f"{label}/{row}".encode() for row, label in enumerate(labels)], labels)
    return Split(images, [str(label) for label in range(class_count)])


@pytest.mark.parametrize(
    ("class_count", "expected"),
    [(100, [68, 56, 78, 8, 23, 84, 90, 65, 74, 76]), (200, [168, 136, 51, 9, 183, 101, 171, 99, 42, 159])],
)
def test_class_order_equals_the_published_order(class_count, expected):
    split = make_numbered_split(class_count, 1)
    assert split_into_tasks(split, split, TaskSplitConfig(classes_per_task=10))[0].class_names == list(
        map(str, expected)
    )


@pytest.mark.parametrize(
    ("num_tasks", "classes_per_task", "expected"),
    [(None, None, [7]), (3, None, [3, 2, 2]), (None, 3, [3, 3, 1]), (2, 2, [2, 2])],
)
def test_task_sizes(num_tasks, classes_per_task, expected):
    assert TaskSplitConfig(num_tasks, classes_per_task).compute_task_sizes(7) == expected


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"classes_per_task": 10}, [50, 10, 10, 10, 10, 10]),
        ({"classes_per_task": 20}, [50, 20, 20, 10]),
        ({"num_tasks": 4}, [50, 17, 17, 16]),
        ({"num_tasks": 3, "classes_per_task": 5}, [50, 5, 5]),
        ({"num_tasks": 1}, [50]),
    ],
)
def test_task_sizes_with_a_larger_first_task(settings, expected):
    assert TaskSplitConfig(first_task_classes=50, **settings).compute_task_sizes(100) == expected


def split_named_classes(class_names, **settings):
    split = Split(make_numbered_split(len(class_names), 1).images, class_names)
    return split_into_tasks(split, split, TaskSplitConfig(**settings))


@pytest.mark.parametrize(
    ("class_names", "class_order", "expected"),
    [
        (["ant", "bee", "cat"], ["Cat", "ant", "bee"], ["cat", "ant", "bee"]),
        (["ant", "bee", "cat"], np.array([2, 0, 1]), ["cat", "ant", "bee"]),
        (["1", "2", "3"], [2, 3, 1], ["2", "3", "1"]),
        (["1", "2", "3"], (2, 0, 1), ["3", "1", "2"]),
    ],
)
def test_class_order_takes_names_or_indices(class_names, class_order, expected):
    tasks = split_named_classes(class_names, class_order=class_order, first_task_classes=2, num_tasks=2)
    assert [task.class_names for task in tasks] == [expected[:2], expected[2:]]
    assert tasks[1].train.encoded([0])[0].startswith(b"%d/" % class_names.index(expected[2]))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"first_task_classes": 2}, "Also set classes_per_task or num_tasks"),
        ({"first_task_classes": 0, "num_tasks": 2}, "first_task_classes=0 is out of range"),
        ({"first_task_classes": 3, "classes_per_task": 1}, "classes_per_task=1 needs 4 classes"),
        ({"first_task_classes": 2, "num_tasks": 3}, "first_task_classes=2 with num_tasks=3 needs 4 classes"),
        ({"class_order": ["ant", "bees", "cat"]}, "'bees'.*Did you mean bee"),
        ({"class_order": [1, 2, 3]}, "'3'.*indices from 0 to 2"),
        ({"class_order": ["ant", 1, 2]}, "'1'.*only names"),
        ({"class_order": ["ant", "ANT", "bee", "cat"]}, "'ant' 2 times"),
        ({"class_order": [2, 0]}, "lacks 1 of the 3 classes: .?bee"),
        *(({"class_order": value}, "Give a list") for value in ("ant", [], {"ant"}, [0.5], 3)),
    ],
)
def test_invalid_protocols_are_rejected(settings, message):
    with pytest.raises(InputError, match=message):
        split_named_classes(["ant", "bee", "cat"], **settings)


@given(st.integers(1, 9), st.integers(1, 9), st.integers(1, 5), st.integers(0, 99))
def test_every_image_keeps_its_class_and_is_in_one_task(class_count, num_tasks, limit, seed):
    split = make_numbered_split(class_count, 4)
    config = TaskSplitConfig(num_tasks, class_order_seed=seed, max_train_samples_per_class=limit)
    if num_tasks > class_count:
        with pytest.raises(InputError, match=f"num_tasks={num_tasks} needs"):
            split_into_tasks(split, split, config)
        return
    tasks = split_into_tasks(split, split, config)
    order = [name for task in tasks for name in task.class_names]
    contents = []
    for task in tasks:
        contents += (images := task.train.encoded(range(len(task.train))))
        assert [image.decode().split("/")[0] for image in images] == [order[label] for label in task.train.labels]
        assert set(task.train.labels) == set(task.test.labels) == set(task.labels)
    assert len(tasks) == num_tasks
    assert len(contents) == len(set(contents)) == class_count * min(limit, 4)


def test_labels_follow_their_images_through_a_shuffled_and_filtered_dataset(color_dataset):
    split = read_split(
        color_dataset["train"].shuffle(seed=1).filter(lambda kind: kind != 1, input_columns="kind"), None, None
    )
    assert split.class_names == [name for name in tiny.COLORS if name != "green"]
    for image, label in zip(split.images.encoded(range(len(split.images))), split.images.labels, strict=True):
        assert np.asarray(open_image(image)).mean((0, 1)) == pytest.approx(
            tiny.COLORS[split.class_names[label]], abs=10
        )


def test_splits_are_matched_by_class_name():
    train, test = make_numbered_split(3, 1), Split(LabeledImages.from_encoded([b"2", b"0"], [0, 1]), ["2", "0"])
    (task,) = split_into_tasks(train, test, TaskSplitConfig())
    assert [task.class_names[label] for label in task.test.labels] == ["2", "0"]
    with pytest.raises(InputError, match="'1' has test images but no training images"):
        split_into_tasks(test, train, TaskSplitConfig())
    tasks = split_into_tasks(make_numbered_split(3, 2), test, TaskSplitConfig(num_tasks=3, shuffle_classes=False))
    assert [(len(task.train), len(task.test)) for task in tasks] == [(2, 1), (2, 0), (2, 1)]


@pytest.mark.parametrize(("labels", "names"), [([10, 9, 10], ["9", "10"]), (["b", "a", "b"], ["a", "b"])])
def test_untyped_labels_are_class_names(color_dataset, labels, names):
    split = read_split(color_dataset["test"].select(range(3)).add_column("label", labels), None, None)
    assert (split.class_names, split.images.labels.tolist()) == (names, [1, 0, 1])


def test_unusable_columns_are_rejected(color_dataset):
    test = color_dataset["test"]
    two_label_columns = test.add_column("shade", [0] * len(test), feature=datasets.ClassLabel(names=["dark"]))
    for split, columns, cause in [
        (test.remove_columns("picture"), (None, None), "no image column"),
        (test.remove_columns("kind"), (None, None), "no label column"),
        (two_label_columns, (None, None), "several label columns.*kind.*shade"),
        (test, ("kind", None), "'kind' holds no images"),
        (test, (None, "color"), "no column 'color'"),
        (test.map(lambda _: {"kind": -1}), (None, None), "No image of the split has a label"),
        (test.select([]), (None, None), "empty"),
    ]:
        with pytest.raises(InputError, match=cause):
            read_split(split, *columns)
