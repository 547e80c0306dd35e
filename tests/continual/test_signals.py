"""Signals outside training stop a run at once."""

import signal

import pytest

from hf_cflat import ContinualLearner, Interrupted
from hf_cflat.continual.inference import Inference
from hf_cflat.data import LabeledImages
from hf_cflat.methods import METHODS
from tests import tiny


@pytest.mark.parametrize("signal_number", [signal.SIGTERM, signal.SIGINT])
@pytest.mark.parametrize(
    ("method", "owner", "function_name", "expected_start_steps"),
    [
        ("icarl", LabeledImages, "verify", [0]),
        ("simplecil", LabeledImages, "preprocess", []),
        ("slca", METHODS["slca"], "end_task", [6]),
        ("finetune", Inference, "_classify_batch", [6]),
    ],
    ids=["verification", "feature_extraction", "alignment", "evaluation"],
)
def test_signal_outside_training_stops_at_once_and_loses_no_step(
    make_config, color_dataset, monkeypatch, signal_number, method, owner, function_name, expected_start_steps
):
    def send_signal(*args, **kwargs):
        signal.raise_signal(signal_number)
        pytest.fail("The run continued after the signal.")

    with monkeypatch.context() as patch, pytest.raises(Interrupted) as interruption:
        patch.setattr(owner, function_name, send_signal)
        ContinualLearner(make_config(method=method)).train(color_dataset)
    assert interruption.value.signal_number == signal_number
    if signal_number == signal.SIGTERM:
        recorder = tiny.StartStepRecorder()
        ContinualLearner(make_config(method=method), [recorder]).train(color_dataset)
        assert recorder.steps[:1] == expected_start_steps
