"""Datasets whose "images" are text, so that a test can tell where each row came from."""

import zipfile

import datasets

from hf_cflat.data import DataConfig, read_test, read_train_and_test


def write_files(root, *files):
    """Write files whose content is their relative path."""
    for file in files:
        (root / file).parent.mkdir(parents=True, exist_ok=True)
        (root / file).write_text(file, encoding="utf-8")
    return root


def write_zip(path, *members):
    """Write an archive whose members' content is their name."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with zipfile.ZipFile(path, "w") as archive:
        for member in members:
            archive.writestr(member, member)
    return path


def write_label_file(root, text, *files, name="metadata.csv"):
    (write_files(root, *files) / name).write_bytes(text if isinstance(text, bytes) else text.encode())
    return root


def make_dataset(labels, contents=None, **columns):
    """By default, an image's content is its label and its index in its class."""
    contents = contents or [f"{label}-{labels[:row].count(label)}" for row, label in enumerate(labels)]
    images = [{"bytes": content if isinstance(content, bytes) else content.encode()} for content in contents]
    return datasets.Dataset.from_dict({"image": images, "label": labels, **columns})


def get_contents(images):
    return [file.decode() for file in images.encoded(range(len(images)))]


def get_rows(split):
    """Return the content and the class name of each row."""
    return list(zip(get_contents(split.images), (split.class_names[i] for i in split.images.labels), strict=True))


def read_rows(dataset, seed=0, **settings):
    """Return the rows of the training split and those of the test split."""
    return [get_rows(split) for split in read_train_and_test(dataset, DataConfig(**settings), seed)]


def read_all_rows(dataset, **settings):
    """Return the class of each image of a dataset that has no test split."""
    return dict(get_rows(read_test(dataset, DataConfig(**settings))))
