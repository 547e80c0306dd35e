"""A larger first task, an explicit class order and the top-5 accuracy, in a complete run."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch

from hf_cflat import ContinualLearner, InputError
from hf_cflat.analysis import Run, write_report
from hf_cflat.continual.evaluation import evaluate_method
from tests import tiny


def test_a_run_follows_the_protocol_and_reports_top5(make_config, color_dataset, tmp_path, capsys):
    settings = {"num_tasks": None, "first_task_classes": 4, "classes_per_task": 2, "max_steps": 1}
    learner = ContinualLearner(make_config(**settings, class_order=range(5, -1, -1)))
    results = learner.train(color_dataset)
    names = list(tiny.COLORS)[::-1]
    assert [task["class_names"] for task in results["tasks"]] == [names[:4], names[4:]]

    last_top5 = learner.evaluate(color_dataset)["top5_accuracy"]
    assert results["top5_accuracies"] == [100, last_top5] and last_top5 > results["last_accuracy"]
    assert results["average_top5_accuracy"] == pytest.approx(50 + last_top5 / 2)
    assert results["nme"]["last_top5_accuracy"] >= results["nme"]["last_accuracy"]
    assert f"Top-5 Last {last_top5:.2f}" in capsys.readouterr().out
    assert "Top-5 Last (%)" in write_report([Run.load(tmp_path / "run")], tmp_path / "report").read_text()

    with pytest.raises(InputError, match="another run, with class_order="):
        ContinualLearner(make_config(**settings, class_order=range(6))).train(color_dataset)
    new_classes = tiny.write_class_directories(tmp_path / "new", ["violet"])
    assert learner.learn(new_classes)["last_top5_accuracy"] is None  # The old classes have no test images there.


def test_top5_counts_the_five_highest_scores():
    class Images(list):
        labels = np.array([0, 4, 5, 6])

    output = SimpleNamespace(logits=-torch.arange(7.0).expand(4, 7), features=None)
    method = SimpleNamespace(
        model=SimpleNamespace(task_sizes=[7], class_names=list("abcdefg")),
        compute_other_scores=lambda features: {"reversed": -output.logits, "tied": 0 * output.logits},
    )
    test = SimpleNamespace(images=Images(range(4)), run=lambda select_outputs: select_outputs(output))
    accuracies = {name: (s.accuracy, s.top5_accuracy) for name, s in evaluate_method(method, [test]).items()}
    assert accuracies == {"head": (25, 50), "reversed": (25, 75), "tied": (25, 50)}
