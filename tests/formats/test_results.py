import json
from pathlib import Path

import pytest
from sklearn.metrics import balanced_accuracy_score

from hf_cflat import ContinualLearner
from hf_cflat.continual.evaluation import MissingTests, mask_missing_scores
from hf_cflat.continual.results import build_results
from hf_cflat.formats.results import HEAD, Results, Scores, TaskRecord
from hf_cflat.formats.tables import format_result_rows

STORED_DIRECTORY = Path(__file__).parents[1] / "stored"
SETTINGS = {"method": "icarl", "rule": "turbo"}


def test_stored_record_serializes_unchanged():
    for entry in json.loads((STORED_DIRECTORY / "format-2/icarl/learner.json").read_bytes())["history"]:
        assert json.dumps(TaskRecord.model_validate(entry).model_dump(mode="json")) == json.dumps(entry)


def test_stored_results_keep_every_value():
    stored = json.loads((STORED_DIRECTORY / "format-1-runs/stopped/results.json").read_bytes())
    content = Results.from_dict(stored).to_dict()
    assert "format_version" not in content and "classifiers" not in content
    assert stored.pop("nme").items() < content["nme"].items()
    assert stored.pop("tasks")[0].items() < content["tasks"][0].items()
    assert all(content[key] == stored[key] for key in stored.keys() - {"format_version"})


def test_balanced_accuracy_of_old_records_is_derived_where_possible():
    scores = [
        Scores(accuracy=90, task_accuracies=[90]),
        Scores(accuracy=90, task_accuracies=[100, 20], class_accuracies=[100, 20]),
        Scores(accuracy=None, task_accuracies=[None, None, 70], class_accuracies=[None, None, 70]),
    ]
    history = [TaskRecord(class_names=[name], scores={HEAD: head}) for name, head in zip("abc", scores, strict=True)]
    results = build_results(history, SETTINGS, list("abc"))
    assert results.balanced_accuracies == [None, 60, None] and results.average_balanced_accuracy is None
    assert [row[3] for row in format_result_rows(results)] == ["Balanced", "-", "60.00", "-"]


def test_balanced_accuracy_is_masked_with_accuracy():
    scores = {HEAD: Scores(accuracy=90, balanced_accuracy=60, task_accuracies=[100, 20], class_accuracies=[100, 20])}
    masked = mask_missing_scores(scores, MissingTests({0}, is_incomplete=True))[HEAD]
    assert (masked.accuracy, masked.get_balanced_accuracy(), masked.task_accuracies) == (None, None, [None, 20])
    assert mask_missing_scores(scores, MissingTests(set(), is_incomplete=False)) == scores


def test_run_and_evaluate_match_scikit_learn_on_imbalanced_classes(make_config, color_dataset, tmp_path):
    test = color_dataset["test"]
    image_column, label_column = test.column_names
    labels = list(test[label_column])
    test = test.select([row for row, label in enumerate(labels) if label == 0 or label not in labels[:row]])
    dataset = type(color_dataset)(train=color_dataset["train"], test=test)
    learner = ContinualLearner(make_config(num_tasks=2, shuffle_classes=False))
    results = learner.train(dataset)
    predictions = [prediction["label"] for prediction in learner.predict(list(test[image_column]))]
    expected = 100 * balanced_accuracy_score(test.features[label_column].int2str(list(test[label_column])), predictions)
    assert results["last_balanced_accuracy"] == pytest.approx(expected) and abs(expected - results["last_accuracy"]) > 1
    evaluation = learner.evaluate(dataset)
    assert evaluation["balanced_accuracy"] == pytest.approx(expected)
    assert evaluation["nme"]["balanced_accuracy"] == results["nme"]["last_balanced_accuracy"] > 0
    assert (
        json.loads((tmp_path / "run/results.json").read_bytes())["balanced_accuracies"]
        == results["balanced_accuracies"]
    )
