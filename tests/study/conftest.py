import json
from pathlib import Path

import pytest

from hf_cflat import ContinualLearner
from hf_cflat.cli import main
from hf_cflat.study.results import StudyRecord

SHORT_RUN_SETTINGS = {
    "method": "icarl",
    "num_tasks": 2,
    "num_train_epochs": 1,
    "memory_size": 12,
    "per_device_train_batch_size": 16,
    "bf16": False,
}


@pytest.fixture
def flags(checkpoints, color_dataset_directory):
    sources = ["--model_name_or_path", checkpoints["vit"], "--dataset_name", color_dataset_directory]
    return [*sources, "--use_cpu", "--disable_tqdm"]


@pytest.fixture
def run_study(flags, tmp_path, monkeypatch):
    """Returns a function that runs `hf-cflat study` on YAML text, and returns the study's record."""
    monkeypatch.chdir(tmp_path)
    Path("short.yaml").write_text(json.dumps(SHORT_RUN_SETTINGS))

    def run_study(text, *extra_flags, output_name="out"):
        has_settings = "\nsettings:" in f"\n{text}"
        Path("study.yaml").write_text(text if has_settings else "settings: {extends: short.yaml}\n" + text)
        main(["study", "study.yaml", "--output_dir", output_name, *flags, *extra_flags])
        return StudyRecord.load(output_name)

    return run_study


@pytest.fixture
def trained_configs(monkeypatch):
    """Replaces training by a mock, and lists the config of each run."""
    configs = []

    def train(self):
        configs.append(self.args)
        Path(self.args.output_dir, "task-0").mkdir(parents=True, exist_ok=True)
        results = dict.fromkeys(("average_accuracy", "last_accuracy", "forgetting", "passes_per_step"), 1.0)
        return results | {"train_samples_per_second": None}

    monkeypatch.setattr(ContinualLearner, "train", train)
    return configs
