import random

import numpy as np
import pytest
import torch
import transformers as hf

from hf_cflat import CFlatTurboConfig, CFlatTurboTrainer, GradientDiagnostics, InputError
from hf_cflat.formats.diagnostics import GRADIENTS
from tests import tiny

SETTINGS = {"use_cpu": True, "disable_tqdm": True, "per_device_train_batch_size": 4, "learning_rate": 1e-2}


def make_trainer(output_dir, callbacks, model=None, **settings):
    args = CFlatTurboConfig(str(output_dir), **SETTINGS | {"max_steps": 4, "save_strategy": "no"} | settings)
    return CFlatTurboTrainer(
        model or tiny.make_network("resnet"), args, train_dataset=tiny.make_examples(), callbacks=callbacks
    )


@pytest.mark.parametrize(
    ("family", "changes", "settings"),
    [
        ("resnet", {}, {"rule": "sssam", "gradient_accumulation_steps": 2}),
        ("vit", {"hidden_dropout_prob": 0.3}, {"rule": "turbo", "trigger_threshold": -1, "bf16": True}),
    ],
)
def test_training_is_bit_equal_with_and_without_diagnostics(tmp_path, family, changes, settings):
    def train_and_get_state(callbacks):
        trainer = make_trainer(tmp_path, callbacks, tiny.make_network(family, **changes), **settings)
        trainer.train()
        draws = {"torch": torch.get_rng_state(), "others": torch.tensor([random.random(), np.random.rand()])}
        return trainer.model.state_dict() | trainer.rule.state_dict() | draws

    expected = train_and_get_state([])
    assert not (tmp_path / "diagnostics").exists()
    torch.testing.assert_close(train_and_get_state([GradientDiagnostics(2)]), expected, atol=0, rtol=0)
    assert len(GRADIENTS.read(tmp_path, 0)["records"]) == 2


def test_a_resume_neither_repeats_nor_loses_a_record(tmp_path):
    settings = {"max_steps": 7, "save_strategy": "steps", "save_steps": 3, "rule": "none"}
    make_trainer(tmp_path, [GradientDiagnostics(2)], **settings).train()
    uninterrupted = GRADIENTS.read(tmp_path, 0)
    with pytest.raises(InputError, match="interval=2, not 5"):
        make_trainer(tmp_path, [GradientDiagnostics()], **settings).train(True)
    make_trainer(tmp_path, [GradientDiagnostics(2)], **settings).train(str(tmp_path / "checkpoint-3"))
    assert GRADIENTS.read(tmp_path, 0) == uninterrupted and uninterrupted["records"][1]["g_vf"]["cosine"]


def test_an_invalid_interval_a_plain_trainer_and_fsdp_are_rejected(tmp_path):
    with pytest.raises(InputError, match="interval=0"):
        GradientDiagnostics(0)
    args = hf.TrainingArguments(str(tmp_path), **SETTINGS)
    with pytest.raises(InputError, match="Use CFlatTurboTrainer"):
        hf.Trainer(
            tiny.make_network(), args, train_dataset=tiny.make_examples(), callbacks=[GradientDiagnostics()]
        ).train()
    sharded = make_trainer(tmp_path, [])
    sharded.is_fsdp_enabled = True
    with pytest.raises(InputError, match="Use DDP"):
        GradientDiagnostics().begin(sharded, None)
