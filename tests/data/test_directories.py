"""Class directories, split directories and archives."""

import io
import tarfile
import unicodedata

import datasets
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from hf_cflat import InputError
from hf_cflat.data import DataConfig, find_image_files, read_test, read_train_and_test
from tests import tiny
from tests.data.dataset_helpers import get_rows, make_dataset, read_all_rows, read_rows, write_files, write_zip

NFC, NFD = (unicodedata.normalize(form, "école") for form in ("NFC", "NFD"))


@pytest.fixture(scope="module", autouse=True)
def extraction_directory(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(datasets.config, "EXTRACTED_DATASETS_PATH", directory := tmp_path_factory.mktemp("extracted"))
        yield directory


@pytest.mark.parametrize("directories", [("train", "test"), ("data/seg_train", "data/seg_test")])
def test_class_and_row_order_equal_imagefolder(tmp_path, directories):
    classes = ["a", "a b", "a-b", "B", "10", "2", "007", NFD, "zebra"]
    names = ("9.jpg", "10.PNG", "a.png")
    files = [f"{split}/{class_name}/{name}" for split in directories for class_name in classes for name in names]
    root = write_files(tmp_path / "photos", *files)
    upstream = datasets.load_dataset("imagefolder", data_dir=str(root), cache_dir=str(tmp_path / "cache"))
    for name, split in zip(("train", "test"), read_train_and_test(root, DataConfig(), 0), strict=True):
        expected = upstream[name].cast_column("image", datasets.Image(decode=False))
        assert split.class_names == [name.replace(NFD, NFC) for name in expected.features["label"].names]
        assert split.images.labels.tolist() == list(expected["label"])
        assert list(split.images.table["image"]) == list(expected["image"])


def test_unusual_names_are_classes_and_skipped_entries_are_logged(tmp_path, caplog):
    expected = {
        "007/a.JPG": "007",
        "[a]*/b::c.jpg": "[a]*",
        "__background__/a.jpg": "__background__",
        "bullet_train/a.jpg": "bullet_train",
        "cat/2020/May/a.jpeg": "cat",
        "cat/my_test_1.png": "cat",
        "cat/phone.HEIC": "cat",
        f"{NFD}/a.jpg": NFC,
        "test tube/train-1.jpg": "test tube",
        "train/a.jpg": "train",
        f"{NFC}/b.jpg": NFC,
    }
    ignored = [".DS_Store", "cat/._a.jpg", "cat/Thumbs.db", "__MACOSX/cat/a.jpg", ".git/objects/1", "README.md"]
    root = write_files(tmp_path / "my [photos]", *expected, *ignored, "cat/notes.txt", ".22 caliber/a.jpg")
    (root / "empty").mkdir()
    (root / "cat/loop").symlink_to(root)
    assert read_all_rows(root) == expected
    skipped = [message.rpartition(": ")[2] for message in caplog.messages]
    assert skipped == ["'cat/notes.txt'.", "'empty'.", "'.22 caliber'."]
    write_files(root, "dog/a.jpg")
    assert "dog" in read_test(root, DataConfig()).class_names


SPLIT_DIRECTORIES = [
    ("train", "test"),
    ("Train", "VAL"),
    ("seg_train", "seg_test"),
    ("train_images", "test_images"),
    ("Training Set", "Validation Set"),
    ("TrainData", "TestData"),
    ("trainset", "testset"),
    ("train2017", "val2017"),
    ("asl_alphabet_train", "asl_alphabet_test"),
]
CLASS_NAMES = ["cat", "barn owl", "train", "test", "007", "__background__", "steam_train", NFC]


@given(
    directories=st.sampled_from(SPLIT_DIRECTORIES),
    classes=st.lists(st.sampled_from(CLASS_NAMES), min_size=2, max_size=3, unique=True),
    wrapper=st.sampled_from(["", "data/", "chest xray/v2/"]),
    template=st.sampled_from(["{split}/{name}", "{split}/{split}/{name}", "{split}/images/{name}"]),
    extra=st.sampled_from(["README.md", "seg_pred/seg_pred/1.jpg", "samples/1.jpg", "cover.jpg"]),
    archive=st.sampled_from([None, "dataset", "splits"]),
)
def test_split_directories_are_never_classes(tmp_path_factory, directories, classes, wrapper, template, extra, archive):
    root = tmp_path_factory.mktemp("layout")
    expected = [{f"{template.format(split=split, name=name)}/1.jpg": name for name in classes} for split in directories]
    if archive == "splits":
        for split, files in zip(directories, expected, strict=True):
            write_zip(root / f"{wrapper}{split}.zip", *files)
        write_files(root, wrapper + extra)
    else:
        expected = [{wrapper + file: name for file, name in files.items()} for files in expected]
        files = [*expected[0], *expected[1], wrapper + extra]
        root = write_zip(root / "dataset.zip", *files) if archive else write_files(root, *files)
    assert list(map(dict, read_rows(root))) == expected


@pytest.mark.parametrize(
    ("train", "test", "others", "settings"),
    [
        ("train/{}", "valid/{}", ["extra/cat/1.jpg"], {}),
        ("training/{}", "test/{}", ["val/cat/1.jpg"], {}),
        ("train/{}", "val/{}", ["test/cat/1.jpg"], {"eval_split_name": "validation"}),
        ("train/{}", "val/{}", ["test/1.jpg"], {}),
        ("may/{}", "june/{}", ["july/cat/1.jpg"], {"train_split_name": "may", "eval_split_name": "june"}),
        ("{}/train", "{}/test", [], {}),
        ("{}", "test/{}", [], {}),
        ("train/pets/{}", "test/pets/{}", [], {"class_directory_depth": 3}),
    ],
)
def test_test_split_is_selected(tmp_path, train, test, others, settings):
    expected = [[(f"{split.format(name)}/1.jpg", name) for name in ("cat", "dog")] for split in (train, test)]
    write_files(tmp_path, *(file for split in expected for file, _ in split), *others)
    assert read_rows(tmp_path, **settings) == expected
    assert get_rows(read_test(None, DataConfig(str(tmp_path), **settings))) == expected[1]


@pytest.mark.parametrize("parent", ["train/", ""])
@pytest.mark.parametrize("unlabeled", ["test", "test/test", "test/unknown", "test_images", "test1", "unlabeled"])
def test_unlabeled_directory_is_neither_a_class_nor_the_test_split(tmp_path, caplog, parent, unlabeled):
    expected = {f"{parent}{name}/{index}.jpg": name for name in ("cat", "dog") for index in range(3)}
    train, test = read_rows(write_files(tmp_path, *expected, f"{unlabeled}/1.jpg"))
    assert dict(train + test) == read_all_rows(tmp_path) == expected
    assert test and "Skipped" in caplog.messages[0]


@pytest.mark.parametrize(
    ("files", "cause", "classes_by_depth"),
    [
        (["train/1.jpg", "test/1.jpg"], "or splits without labels", {1: ["test", "train"]}),
        (["train_images/1.jpg", "a/1.jpg", "b/1.jpg"], "without labels", {1: ["a", "b", "train_images"]}),
        (["train/steam/1.jpg", "car/1.jpg"], "a split, or a class beside 'car'", {1: ["car", "train"], 2: ["steam"]}),
        (["all/cat/1.jpg", "all/dog/1.jpg"], "one class with subdirectories", {1: ["all"], 2: ["cat", "dog"]}),
        ([f"{a}/{b}/1.jpg" for a in "xy" for b in "ab"], "a directory of classes", {1: ["x", "y"], 2: ["a", "b"]}),
        (["a/1.jpg", "b/1.jpg", "old/a/1.jpg", "old/b/1.jpg"], "old could be a directory", {1: ["a", "b", "old"]}),
        (["asl_train/a/1.jpg", "asl_train/b/1.jpg", "docs/1.jpg"], "asl_train could be a directory", {2: ["a", "b"]}),
        (["images/a/1.jpg", "docs/1.jpg"], "images could be a directory of classes", {2: ["a"]}),
    ],
)
def test_ambiguous_layout_names_the_setting_that_resolves_it(tmp_path, files, cause, classes_by_depth):
    with pytest.raises(InputError, match=cause) as error:
        read_rows(write_files(tmp_path, *files))
    for depth, class_names in classes_by_depth.items():
        assert f"class_directory_depth={depth}" in str(error.value)
        assert read_test(tmp_path, DataConfig(class_directory_depth=depth)).class_names == class_names


@pytest.mark.parametrize(
    ("files", "cause"),
    [
        (["cat/1.jpg", "2.jpg"], "in no class directory: '2.jpg'"),
        (["1.jpg"], "in no class directory"),
        (["images/1.jpg"], "in no class directory"),
        (["train/cat/1.jpg", "test/cat/1.jpg", "test/2.jpg"], "test has images in no class directory"),
        (["train/train/1.jpg", "test/test/1.jpg"], "in no class directory"),
        (["cat/1.jpg", "cat/2.CR2"], "'cat/2.CR2'. Convert"),
        (["cat/1.jpg", "dog.rar"], "dog.rar. Extract it"),
        (["cat/1.jpg", "dog.zip"], "Cannot extract .*dog.zip"),
        (["test/cat/1.jpg"], "no split named train, only test"),
        (["train/cat/1.jpg", "val/cat/1.jpg", "valid/cat/1.jpg"], "val and valid could each be"),
        ([], "holds no images"),
    ],
)
def test_invalid_layout_is_rejected(tmp_path, files, cause):
    with pytest.raises(InputError, match=cause):
        read_rows(write_files(tmp_path, *files))


@pytest.mark.parametrize("link", ["dog", "cat/2.jpg", "cat/more"])
def test_dangling_link_is_rejected(tmp_path, link):
    (write_files(tmp_path, "cat/1.jpg") / link).symlink_to(tmp_path / "missing")
    with pytest.raises(InputError, match=f"{link} is a symbolic link to .*missing, which does not exist"):
        read_rows(tmp_path)


def test_archives_are_class_directories(tmp_path):
    write_files(tmp_path, "cat/1.jpg")
    write_zip(tmp_path / "cat/more.zip", "2.jpg")
    write_zip(tmp_path / "dog.zip", "dog/1.jpg", "__MACOSX/dog/._1.jpg", "../outside.jpg")
    write_zip(tmp_path / f"{NFC}.ZIP", "3.jpg", "may\\4.jpg")
    with tarfile.open(tmp_path / "owl.tar.gz", "w:gz") as archive:
        archive.add(tmp_path / "cat/1.jpg", "./owl/5.jpg")
    expected = [("2.jpg", "cat"), ("3.jpg", NFC), ("cat/1.jpg", "cat"), ("cat/1.jpg", "owl"), ("dog/1.jpg", "dog")]
    assert sorted(get_rows(read_test(tmp_path, DataConfig()))) == [*expected, ("may\\4.jpg", NFC)]


@pytest.mark.parametrize("members", [["cat/1.jpg", "dog/1.jpg"], ["pets/cat/1.jpg", "pets/dog/1.jpg"], ["cat/1.jpg"]])
def test_archive_of_a_dataset_is_read_again_after_it_changes(tmp_path, members):
    expected = {member: member.split("/")[-2] for member in members}
    assert read_all_rows(write_zip(tmp_path / "pets.zip", *members)) == read_all_rows(tmp_path) == expected
    assert read_all_rows(write_zip(tmp_path / "pets.zip", "owl/10.jpg")) == {"owl/10.jpg": "owl"}


def test_archive_of_other_images_extends_its_class(tmp_path):
    write_zip(write_files(tmp_path, "cat/1.jpg") / "cat.zip", "2.jpg")
    assert read_all_rows(tmp_path) == {"cat/1.jpg": "cat", "2.jpg": "cat"}


def test_output_directory_inside_the_dataset_is_not_a_class(tmp_path):
    write_files(tmp_path, "run/1.jpg", "walk/1.jpg", "out/run.json", "out/results.json", "out/report/accuracy.png")
    assert read_all_rows(tmp_path) == {"run/1.jpg": "run", "walk/1.jpg": "walk"}


def test_extracted_archive_is_skipped(tmp_path, caplog, extraction_directory):
    before = set(extraction_directory.iterdir())
    write_files(tmp_path, "cat/1.jpg", "dog/1.jpg")
    write_zip(tmp_path / "cat.zip", "1.jpg", "deleted.jpg")
    write_zip(tmp_path / "download.zip", "cat/1.jpg", "dog/1.jpg")
    assert read_all_rows(tmp_path) == {"cat/1.jpg": "cat", "dog/1.jpg": "dog"}
    assert "'cat.zip', 'download.zip'" in caplog.text and set(extraction_directory.iterdir()) == before


@pytest.mark.parametrize(
    "name", ["photos", "data/photos", "./photos", "/missing/photos", "a/b/c", "labels.csv", "~/x y"]
)
def test_missing_path_is_reported_as_missing(tmp_path, monkeypatch, name):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(InputError, match="does not exist at /") as error:
        read_rows(name)
    assert ("Hub" in str(error.value)) == (name in ("photos", "data/photos"))


def test_invalid_settings_and_objects_are_rejected():
    dataset = make_dataset(["a", "b"])
    for data, settings, cause in [
        (dataset, {"holdout_fraction": 1}, "holdout_fraction=1"),
        (dataset, {"task_column": "label", "label_column_name": "label"}, "also the column"),
        (dataset, {"task_column": "label"}, "no label column"),
        (dataset, {"task_column": "domain"}, "task_column='domain' is not a column"),
        (dataset, {"eval_split_name": "dev"}, "no split named dev"),
        (dataset.to_iterable_dataset(), {}, "IterableDataset"),
        ({}, {}, "is a dict"),
        (None, {}, "no data"),
    ]:
        with pytest.raises(InputError, match=cause):
            read_rows(data, **settings)


def test_parquet_loads_as_a_file_and_as_a_directory(tmp_path):
    train, test = make_dataset([10, 9]), make_dataset([9])
    train.to_parquet(tmp_path / "data/train.parquet")
    test.to_parquet(tmp_path / "data/test.parquet")
    write_files(tmp_path, *(f"data/figures/{number}.png" for number in range(3)))
    assert read_rows(tmp_path / "data") == [[("10-0", "10"), ("9-0", "9")], [("9-0", "9")]]
    file = (tmp_path / "data/train.parquet").rename(tmp_path / "all [1].parquet")
    assert read_test(file, DataConfig()).class_names == ["9", "10"]
    assert len(read_test({"a": train, "b": test}, DataConfig()).images) == 3


def test_digest_is_equal_for_files_and_bytes(tmp_path):
    Image.new("RGB", (4, 4)).save(file := io.BytesIO(), "PNG")
    (write_files(tmp_path, "a/1.png") / "a/1.png").write_bytes(file.getvalue())
    images = read_test(tmp_path, DataConfig()).images
    assert images.table[0]["image"] == {"bytes": None, "path": str(tmp_path / "a/1.png")}
    combined = images + type(images).from_encoded([file.getvalue()], [0])
    assert combined.select(np.array([0])).verify(["a"]) == combined.select(np.array([1])).verify(["a"])


def test_find_image_files_is_sorted_and_lazy(tmp_path):
    write_files(tmp_path, "b.JPG", "a/2.png", "a/1.heic", "a/._1.png", "text/notes.txt", "scan")
    files = find_image_files([tmp_path, tmp_path / "scan", tmp_path / "missing"])
    assert [next(files) for _ in range(4)] == [tmp_path / name for name in ("a/1.heic", "a/2.png", "b.JPG", "scan")]
    with pytest.raises(InputError, match="missing does not exist"):
        next(files)
    with pytest.raises(InputError, match="holds no image"):
        list(find_image_files(tmp_path / "text"))


def test_images_without_an_extension_are_read(tmp_path):
    tiny.write_class_directories(tmp_path, ["red", "green"], 3)
    for path in list(tmp_path.glob("red/*.png")):
        path.rename(path.with_suffix(""))
    (tmp_path / "red/README").write_text("Not an image")
    split = read_test(tmp_path, DataConfig())
    assert (split.class_names, len(split.images), len(list(find_image_files(tmp_path)))) == (["green", "red"], 6, 6)
