"""A validation holdout changes a run's data."""

import json
import shutil
from pathlib import Path

import pytest

from hf_cflat import ContinualConfig, ContinualLearner, InputError


def test_run_stored_before_validation_fraction_existed_does_not_resume_with_it(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(Path(__file__).parents[1] / "stored/format-1-runs", tmp_path / "copy"))
    stored = json.loads(Path("stopped/run.json").read_bytes())
    names = ("model_name_or_path", "num_tasks", "num_train_epochs", "per_device_train_batch_size", "learning_rate")
    settings = {
        name: stored[name]
        for name in (*names, "method", "augmentation", "horizontal_flip", "optim", "memory_size", "bf16")
    }
    args = ContinualConfig("stopped", dataset_name="data", use_cpu=True, validation_fraction=0.2, **settings)
    with pytest.raises(InputError, match=r"other data|validation_fraction"):
        ContinualLearner(args).train()
