import json

import pytest

from hf_cflat.analysis import Run
from hf_cflat.errors import InputError
from tests.analysis import samples


def test_run_is_named_after_its_directory_or_renamed_file(tmp_path, monkeypatch):
    directory = samples.save_results(tmp_path / "birds", samples.make_results())
    monkeypatch.chdir(directory)
    assert {Run.load(path).name for path in (directory, directory / "results.json", ".", "results.json")} == {"birds"}
    assert Run.load((directory / "results.json").rename(directory / "seed-1.json")).name == "seed-1"


def get_load_error(directory):
    with pytest.raises(InputError) as caught:
        Run.load(directory)
    message = str(caught.value)
    assert str(directory / "results.json") in message and "\n" not in message
    return message


@pytest.mark.parametrize("content", [None, b"", b'{"tasks": [', b"\xff\xfe\x00", b"[1]", b"null", b'{"loss": 1}'])
def test_missing_corrupt_or_foreign_file_is_rejected(tmp_path, content):
    if content is not None:
        (tmp_path / "results.json").write_bytes(content)
    get_load_error(tmp_path)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"format_version": 99}, "format_version: Version 99 is not one that"),
        ({"tasks": []}, "tasks: List should have at least 1 item"),
        ({"tasks": [samples.make_task("ant")] * 3}, "tasks[0].class_names: Input should be a valid list"),
        (
            {"tasks": [samples.make_task(["ant", "bee"], steps=4)] * 3},
            "tasks[0]: anchors=2 and shortcuts=3 exceed steps=4",
        ),
        ({"accuracies": [90.0, 75.0]}, "accuracies has length 2, not 3"),
        ({"accuracies": [90.0, "75", 60.0]}, "accuracies[1]: Input should be a valid number"),
        ({"last_accuracy": float("nan")}, "last_accuracy: Input should be a finite number"),
        ({"accuracy_matrix": [[1.0], [1.0], [1.0]]}, "accuracy_matrix[1] has length 1, not 2"),
        ({"class_accuracies": [None, [1.0], None]}, "class_accuracies[1] has length 1, not 3"),
        ({"config": {"method": "icarl", "rule": "none"}}, "config.class_order: Field required"),
        ({"config": {"method": "icarl", "rule": "none", "class_order": ["ant"]}}, "lacks some of the tasks' 4 classes"),
    ],
)
def test_schema_error_names_the_key(tmp_path, change, cause):
    (tmp_path / "results.json").write_text(json.dumps(samples.make_results_with_classes() | change))
    assert cause in get_load_error(tmp_path)
