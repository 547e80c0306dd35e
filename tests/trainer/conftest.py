import pytest
import transformers as hf

from hf_cflat import CFlatTurboConfig, CFlatTurboTrainer
from tests import tiny

SETTINGS = {
    "use_cpu": True,
    "disable_tqdm": True,
    "save_strategy": "no",
    "num_train_epochs": 1,
    "per_device_train_batch_size": 8,
    "learning_rate": 0.05,
    "optim": "sgd",
}
# With these, a run of a few steps has both anchors and shortcuts.
RULE_SETTINGS = {"plain_steps": 0, "max_passes": 4}


@pytest.fixture
def make_trainer(tmp_path):
    """Returns a function that builds our trainer, or the upstream one, with `tmp_path/out` as its output_dir."""

    def make_trainer(model, examples=None, upstream=False, trainer_options=None, **settings):
        options = {"train_dataset": examples or tiny.make_examples(), **(trainer_options or {})}
        output_dir = str(tmp_path / "out")
        if upstream:
            return hf.Trainer(model, hf.TrainingArguments(output_dir, **SETTINGS | settings), **options)
        return CFlatTurboTrainer(model, CFlatTurboConfig(output_dir, **SETTINGS | RULE_SETTINGS | settings), **options)

    return make_trainer


@pytest.fixture
def run_trainer(make_trainer):
    """Like `make_trainer`, but the trainer has trained."""

    def run_trainer(*args, **kwargs):
        trainer = make_trainer(*args, **kwargs)
        trainer.train()
        return trainer

    return run_trainer
