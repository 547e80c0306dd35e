"""metadata.csv, and the label files of Kaggle, Roboflow and Label Studio."""

import json

import datasets
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from hf_cflat import InputError
from hf_cflat.data import DataConfig, read_test, read_train_and_test
from tests.data.dataset_helpers import read_all_rows, read_rows, write_files, write_label_file, write_zip

LABELS = {"1": "cat", "2": "dog", "3": "cat", "4": "dog"}


def test_json_lines_metadata_is_read_by_datasets(tmp_path):
    write_label_file(tmp_path, '{"file_name": "a.jpg", "label": "cat"}\n', "a.jpg", name="metadata.jsonl")
    assert read_rows(tmp_path) == [[("a.jpg", "cat")], []]


@pytest.mark.parametrize(
    "text",
    [
        "file_name,label\na/1.jpg,007\né.jpg,NA\n3.jpg,1.0\n",
        "\ufeffFile Name;Label;\r\n\r\na\\1.jpg ; 007;\r\n;;\r\n./e\u0301.jpg;NA;\r\n3.jpg;1.0",
        'My photos\n\nlabels\tnote\tFILENAME\n007\t"a,\nb"\ta/1.jpg\nNA\t\té.jpg\n"1.0"\t\t3.jpg\n',
        "Exported by,Ana\n,id,class\n0,1,007\n1,é,NA\n,id,class\n2,3,['1.0']",
    ],
)
def test_csv_dialects_give_the_same_rows(tmp_path, text):
    write_label_file(tmp_path, text, "a/1.jpg", "é.jpg", "3.jpg")
    for source in (tmp_path, tmp_path / "metadata.csv"):
        assert read_all_rows(source) == {"a/1.jpg": "007", "é.jpg": "NA", "3.jpg": "1.0"}


def test_splits_come_from_a_column_a_directory_or_a_file_name(tmp_path):
    files = "train/1.jpg", "train/2.jpg", "val/1.jpg"
    text = "file_name,label,split\nval/1.jpg,9,Test\ntrain/1.jpg,10,train\ntrain/2.jpg,9,Train"
    write_label_file(tmp_path / "a", text, *files)
    write_label_file(tmp_path / "b", "file_name,label\ntrain/1.jpg,10\ntrain/2.jpg,9\nval/1.jpg,9", *files)
    write_label_file(tmp_path / "c", "file_name,label\n1.jpg,10\n2.jpg,9", *files, name="train/metadata.csv")
    write_label_file(tmp_path / "c", "file_name,label\n1.jpg,9", name="val/metadata.csv")
    write_label_file(tmp_path / "d", "id,target\n1,10\n2,9", *files, name="train.csv")
    write_label_file(tmp_path / "d", "id,target\n1,9", name="val.csv")
    write_label_file(tmp_path / "e", text + "\ntrain/3.jpg,-1,train", *files, "train/3.jpg", name="labels.csv")
    for root in tmp_path.iterdir():
        assert read_rows(root) == [[("train/1.jpg", "10"), ("train/2.jpg", "9")], [("val/1.jpg", "9")]]
        assert read_train_and_test(root, DataConfig(), 0)[0].class_names == ["9", "10"]


def test_columns_can_be_named(tmp_path):
    write_label_file(tmp_path, "Path,Kind,Year\n1.jpg,owl,10\n2.jpg,owl,9", "1.jpg", "2.jpg")
    split = read_test(tmp_path, DataConfig(image_column_name="path", label_column_name="kind", task_column="year"))
    assert (split.class_names, split.domain_names, split.domains.tolist()) == (["owl"], ["9", "10"], [1, 0])


def test_unlisted_images_and_doubtful_labels_are_logged(tmp_path, caplog):
    read_all_rows(write_label_file(tmp_path, "file_name,label\n1.jpg,1\n2.jpg,1E+03", "1.jpg", "2.jpg", "3.jpg"))
    assert "line 3: the label '1E+03'" in caplog.messages[0] and "'3.jpg'" in caplog.messages[1]


@settings(max_examples=25)
@given(
    name=st.sampled_from(["train.csv", "labels.csv", "trainLabels.csv", "Training_set.csv", "data.tsv"]),
    directories=st.sampled_from([("train", "test"), ("train_images", "test_images"), ("train/train", "test/test")]),
    header=st.sampled_from(["id,label", "id_code,diagnosis", "Image,Class", "image_id,animal"]),
    reference=st.sampled_from(
        ["{id}", "{id}.0", "{id}.jpg", "{directory}/{id}.jpg", "C:\\data\\{directory}\\{id}.JPG"]
    ),
    test_table=st.sampled_from([None, "{id}\n1", "{id},width\n1,640\n2,640", "{id},{label}\n1,-1", "{id},{label}\n1,"]),
    is_zipped=st.booleans(),
)
def test_kaggle_ids_resolve_to_training_images(
    tmp_path_factory, name, directories, header, reference, test_table, is_zipped
):
    root, (train_directory, test_directory) = tmp_path_factory.mktemp("kaggle"), directories
    expected = {f"{train_directory}/{image_id}.jpg": label for image_id, label in LABELS.items()}
    write_files(root, *(f"{test_directory}/{image_id}.jpg" for image_id in LABELS))
    if is_zipped:
        write_zip(root / f"{train_directory.split('/')[0]}.zip", *expected)
    else:
        write_files(root, *expected)
    rows = [f"{reference.format(id=key, directory=train_directory)},{label}" for key, label in LABELS.items()]
    write_label_file(root, "\n".join([header, *rows]), name=name)
    write_label_file(root, f"{header}\n1,cat\n2,cat", name="sample_submission.csv")
    if test_table:
        id_name, label_name = header.split(",")
        write_label_file(root, test_table.format(id=id_name, label=label_name), name="test.csv")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(datasets.config, "EXTRACTED_DATASETS_PATH", tmp_path_factory.mktemp("extracted"))
        train, test = read_rows(root)
        assert dict(train + test) == read_all_rows(root / name) == expected


def test_label_file_overrides_directories_unless_it_repeats_them(tmp_path):
    files = ["may/1.jpg", "may/2.jpg", "june/3.jpg", "june/4.jpg"]
    write_label_file(tmp_path, "id,label\n1,cat\n2,dog\n3,cat\n4,dog", *files, name="labels.csv")
    assert read_all_rows(tmp_path) == dict(zip(files, LABELS.values(), strict=True))
    by_directory = {file: file.split("/")[0] for file in files}
    assert read_all_rows(tmp_path, class_directory_depth=1) == by_directory
    for text in ("id,label\n1,0\n2,0\n3,1\n4,1", "index,name\n0,may\n1,june", "1,0\n2,0\n3,1\n4,1"):
        assert read_all_rows(write_label_file(tmp_path, text, name="labels.csv")) == by_directory
    for text in ("id,label\n1,é".encode("cp1252"), "id,pet,note\n1,cat,a\n2,dog,a"):
        with pytest.raises(InputError, match=r"labels\.csv, line .* set class_directory_depth"):
            read_rows(write_label_file(tmp_path, text, name="labels.csv"))


def test_file_of_any_name_that_contradicts_the_directories_is_rejected(tmp_path):
    files = ["may/1.jpg", "may/2.jpg", "june/3.jpg", "june/4.jpg"]
    write_label_file(tmp_path, "id,label\n1,cat\n2,dog\n3,cat\n4,dog", *files, name="pets.csv")
    with pytest.raises(InputError, match=r"pets\.csv gives other classes.*dataset_name.*class_directory_depth"):
        read_rows(tmp_path)
    for text in ("id,label\n1,may\n2,may\n3,june\n4,june", "id,author,license\n1,a,b\n2,c,d\n3,a,b"):
        write_label_file(tmp_path, text, name="pets.csv")
        assert read_all_rows(tmp_path) == {file: file.split("/")[0] for file in files}


@pytest.mark.parametrize(
    "text_by_name",
    [
        {"train.csv": "id,label\n1,cat\n2,dog", "test.csv": "id,label\n3,cat\n4,dog"},
        {"labels.csv": "id,label,split\n1,cat,train\n2,dog,train\n3,cat,test\n4,dog,test"},
        {"labels.csv": "id,label,data set\n1,cat,train\n2,dog,Train\n3,cat,valid\n4,dog,valid"},
    ],
)
def test_label_files_give_the_splits_of_class_directories(tmp_path, text_by_name):
    rows = [(f"{label}/{image_id}.jpg", label) for image_id, label in LABELS.items()]
    for name, text in text_by_name.items():
        write_label_file(tmp_path, text, *dict(rows), name=name)
    assert read_rows(tmp_path) == [rows[:2], rows[2:]]


def test_constant_test_label_needs_eval_split_name(tmp_path):
    write_label_file(tmp_path, "id,label\n0,0\n1,1", *(f"{index}.jpg" for index in range(12)), name="train.csv")
    write_label_file(tmp_path, "id,label\n" + "".join(f"{index},0\n" for index in range(2, 12)), name="test.csv")
    with pytest.raises(InputError, match=r"could be a placeholder\. Set eval_split_name"):
        read_rows(tmp_path)
    assert len(read_rows(tmp_path, eval_split_name="test")[1]) == 10


def test_one_hot_class_may_have_the_name_of_a_label_column(tmp_path):
    write_label_file(tmp_path, "id,target,bow,arrow\n1,1,0,0\n2,0,1,0\n3,0,0,1", "1.jpg", "2.jpg", "3.jpg")
    assert read_all_rows(tmp_path) == {"1.jpg": "target", "2.jpg": "bow", "3.jpg": "arrow"}


def test_ambiguous_ids_and_label_files_name_the_setting_that_resolves_them(tmp_path):
    write_label_file(tmp_path, "id,label\n1,cat", "images/1.jpg", "masks/1.png", name="labels.csv")
    with pytest.raises(InputError, match=r"line 2: '1' could be .* Set image_directory"):
        read_rows(tmp_path)
    assert read_all_rows(tmp_path, image_directory="images") == {"images/1.jpg": "cat"}
    write_label_file(tmp_path, "id,label\n1,dog", name="labels_v2.csv")
    with pytest.raises(InputError, match="Give one of them as dataset_name"):
        read_rows(tmp_path, image_directory="images")
    assert read_all_rows(tmp_path / "labels_v2.csv", image_directory=str(tmp_path / "masks")) == {"masks/1.png": "dog"}


def test_missing_training_image_does_not_resolve_to_a_test_image(tmp_path):
    for name in ("train.csv", "train/metadata.csv"):
        root = tmp_path / name.replace("/", "-")
        with pytest.raises(InputError, match="line 3: there is no image '2'"):
            read_rows(write_label_file(root, "id,label\n1,cat\n2,dog", "train/1.jpg", "test/2.jpg", name=name))


def test_roboflow_one_hot_columns_are_the_classes(tmp_path):
    header = "filename, Unlabeled, barn owl, label\n"
    files = "train/1.jpg", "train/2.jpg", "train/3.jpg", "train/4.jpg", "valid/1.jpg"
    rows = "1.jpg, 0, 1, 0\n2.jpg, 0, 0, 1\n3.jpg, 1, 0, 0\n4.jpg, 0, 0, 0"
    write_label_file(tmp_path, header + rows, *files, name="train/_classes.csv")
    write_label_file(tmp_path, "filename, label, note\n1.jpg, 1, blurred", name="valid/_classes.csv")
    assert read_rows(tmp_path) == [[("train/1.jpg", "barn owl"), ("train/2.jpg", "label")], [("valid/1.jpg", "label")]]
    write_label_file(tmp_path, header + "1.jpg, 0, 1, 1", name="train/_classes.csv")
    with pytest.raises(InputError, match="line 2: the row has several labels, 'barn owl', 'label'"):
        read_rows(tmp_path)


def test_one_hot_columns_are_detected_in_any_label_file(tmp_path):
    write_label_file(tmp_path, "image,MEL,NV\n1,1.0,0.0\n2,0.0,1.0", "images/1.jpg", "images/2.jpg", name="truth.csv")
    assert read_all_rows(tmp_path) == {"images/1.jpg": "MEL", "images/2.jpg": "NV"}


def format_label_studio_export(form, choices_by_url):
    records = []
    for number, (url, choices) in enumerate(choices_by_url.items(), 1):
        if form == "json":
            results = [{"type": "choices", "from_name": "pet", "value": {"choices": choices}}]
            annotations = [{"id": 9, "was_cancelled": True, "result": []}, {"id": number, "result": results}]
            records.append({"id": number, "data": {"image": url}, "annotations": annotations if choices else []})
        else:
            choice = {"choices": choices} if choices[1:] else "".join(choices)
            records.append({"annotation_id": number, "annotator": 1, "pet": choice, "id": number, "image": url})
    if form != "csv":
        return json.dumps(records)
    lines = [records[0], *(record.values() for record in records)]
    return "\n".join(",".join(f'"{cell}"' for cell in line) for line in lines)


@pytest.mark.parametrize("form", ["csv", "json", "min.json"])
def test_label_studio_export_is_read(tmp_path, form):
    choices_by_url = {
        "/data/upload/1/8a3f2c1d-2.jpg": ["cat"],
        "/data/local-files/?d=pets/images/my%20dog.jpg": ["dog"],
        "https://example.com/pets/1.jpg?token=a": ["barn owl"],
        "/data/upload/1/00000000-new.jpg": [],
    }
    expected = {"images/2.jpg": "cat", "images/my dog.jpg": "dog", "images/1.jpg": "barn owl"}
    name = f"project-1-at-2025-01-01-10-00-ab12cd34.{form}"
    write_label_file(tmp_path, format_label_studio_export(form, choices_by_url), *expected, "images/new.jpg", name=name)
    assert read_all_rows(tmp_path) == read_all_rows(tmp_path / name) == expected
    write_label_file(tmp_path, format_label_studio_export(form, {"/1.jpg": ["cat", "dog"]}), name=name)
    with pytest.raises(InputError, match="several labels, 'cat', 'dog'"):
        read_rows(tmp_path)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("file_name,label\n1.jpg,cat".encode("utf-16"), "line 1: the text is not UTF-8"),
        ("file_name,label\n1.jpg,é".encode("cp1252"), "line 2: the text is not UTF-8"),
        ("file_name,label\n\n1.jpg,\n2.jpg,cat", "line 3: the label is empty"),
        ("file_name,label\n1.jpg,", "No image of the split has a label"),
        ("file_name,label\n1.jpg,cat, tabby", "line 2: the row has 3 cells"),
        ('file_name,label\n1.jpg,"cat\n1.jpg,cat', "line 2: label spans several lines"),
        ("file_name,label\n3.jpg,cat", "line 2: there is no image '3.jpg'"),
        ("file_name,label\n../outside.jpg,cat", "line 2: there is no image '../outside.jpg'"),
        ("file_name,label\nb/4.jpg,cat", "line 2: there is no image 'b/4.jpg'"),
        ("file_name,label\n1.jpg,cat\n1.jpg,dog", "line 3: '1.jpg' is 'dog', but .*line 2"),
        ("file_name,label\n1.jpg,cat\n2.jpg,cat;dog", "line 3: 'cat;dog' lists several labels"),
        ("file_name,label\n1.jpg,\"['cat', 'dog']\"", "line 2: the row has several labels"),
        ("file_name,label\n1.jpg,['cat' 'dog']", "line 2: the row has several labels"),
        ("file_name,label,split\n1.jpg,cat,trian", "line 2: the split 'trian' is unknown"),
        ("file_name,text\n1.jpg,a cat\n2.jpg,a dog", "line 1: .*Set label_column_name"),
        ("file_name,weight\n1.jpg,2.5\n2.jpg,2.5", "line 1: .*Set label_column_name"),
        ("file_name,label,label\n1.jpg,cat,dog", "needs exactly one label column"),
        ("1.jpg,cat\n2.jpg,cat", "has no header"),
        ("1,0\n2,0", "has no header"),
        ("name,label\n3.jpg,cat", "no column file_name"),
        ("file_name,label", "only a header"),
    ],
)
def test_invalid_label_file_is_rejected_with_its_line(tmp_path, text, cause):
    write_files(tmp_path, "outside.jpg")
    with pytest.raises(InputError, match=cause):
        read_rows(write_label_file(tmp_path / "data", text, "1.jpg", "2.jpg", "a/4.jpg"))
