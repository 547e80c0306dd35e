import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics import accuracy_score, balanced_accuracy_score

from hf_cflat.continual.metrics import ContinualAccuracy, TaskAccuracy


def test_accuracy_is_pooled_over_images_and_grouped_by_uneven_tasks():
    result = TaskAccuracy().compute(predictions=[0, 1, 1, 2, 0], references=[0, 1, 0, 1, 2], task_sizes=[2, 1, 1])
    assert result == {
        "accuracy": 40,
        "balanced_accuracy": pytest.approx(100 / 3),
        "task_accuracies": [50, 0, None],
        "class_accuracies": [50, 50, 0, None],
    }


@pytest.mark.filterwarnings("ignore:y_pred contains classes", "ignore:A single label")
@given(st.lists(st.tuples(st.integers(0, 4), st.integers(0, 4)), min_size=1))
def test_accuracies_match_scikit_learn(pairs):
    predictions, references = map(list, zip(*pairs, strict=True))
    result = TaskAccuracy().compute(predictions=predictions, references=references, task_sizes=[3, 2])
    assert result["accuracy"] == pytest.approx(100 * accuracy_score(references, predictions))
    assert result["balanced_accuracy"] == pytest.approx(100 * balanced_accuracy_score(references, predictions))


def test_summary_matches_closed_form():
    # The first task peaks after the second. The second is best at the end, so it has forgotten nothing.
    result = ContinualAccuracy().compute(accuracies=[80, 75, 55], matrix=[[80], [90, 60], [50, 70, 45]])
    assert (result["average_accuracy"], result["last_accuracy"], result["forgetting"]) == (70, 55, 20)


def test_one_task_has_no_forgetting():
    assert ContinualAccuracy().compute(accuracies=[80], matrix=[[80]])["forgetting"] is None
