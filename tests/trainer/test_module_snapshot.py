"""The conditions under which CUDA graphs are replayed. They are checked on the host, and need no GPU."""

import peft
import pytest
import torch
from torch import nn

from hf_cflat import CFlatTurboConfig, CFlatTurboTrainer, ContinualLearner, compat
from hf_cflat.methods import METHODS
from hf_cflat.trainer.module_snapshot import ModuleSnapshot
from tests import tiny

CHANGES = {
    "parameter": lambda model: setattr(model[0], "bias", nn.Parameter(torch.zeros(2))),
    "buffer": lambda model: setattr(model[1], "running_mean", torch.zeros(2)),
    "storage": lambda model: setattr(model[1].running_mean, "data", torch.zeros(2)),
    "mode": lambda model: model[1].eval(),
    "none": lambda model: setattr(model[1], "momentum", 0.1),
    "rate": lambda model: setattr(model[2], "p", 0.2),
    "forward": lambda model: setattr(model[2], "forward", torch.relu),
    "replaced module": lambda model: setattr(model, "2", nn.ReLU()),
    "added module": lambda model: model.append(nn.ReLU()),
}


@pytest.mark.parametrize("name", CHANGES)
def test_a_change_is_detected(name):
    model = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2, momentum=None), nn.Dropout(0.1))
    snapshot = ModuleSnapshot(model)
    assert not snapshot.has_changed()
    CHANGES[name](model)
    assert snapshot.has_changed()


def test_a_changed_lora_scale_or_config_is_detected():
    model = peft.get_peft_model(tiny.make_network(), peft.LoraConfig(target_modules=["v_proj"]))
    snapshot = ModuleSnapshot(model)
    model.vit.layers[0].attention.v_proj.set_scale("default", 3.0)
    assert snapshot.has_changed()
    snapshot = ModuleSnapshot(model)
    model.config.problem_type = "regression"
    assert snapshot.has_changed()


@pytest.fixture
def changes(monkeypatch):
    """For each pass, whether the model has changed since its trainer's first pass."""
    results, snapshots = [], {}

    def check_snapshot(trainer):
        if trainer not in snapshots:
            snapshots[trainer] = ModuleSnapshot(trainer.model)
        results.append(snapshots[trainer].has_changed())

    make_closure = CFlatTurboTrainer._make_pass_closure

    def make_checked_closure(trainer, *args):
        run_pass = make_closure(trainer, *args)
        return lambda: (run_pass(), check_snapshot(trainer))[0]

    monkeypatch.setattr(CFlatTurboTrainer, "_make_pass_closure", make_checked_closure)
    return results


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_steps_evaluations_and_saves_do_not_change_the_snapshot(run_trainer, changes, family):
    settings = {"eval_strategy": "steps", "eval_steps": 1, "save_strategy": "steps", "save_steps": 1, "bf16": True}
    options = {"eval_dataset": tiny.make_examples(2)}
    trainer = run_trainer(tiny.make_network(family), trainer_options=options, max_steps=3, **settings)
    assert changes == [False] * trainer.rule.counts.passes


@pytest.mark.parametrize("method", sorted(METHODS.keys() - {"simplecil"}))
def test_a_methods_steps_do_not_change_the_snapshot(make_config, color_dataset, changes, method):
    ContinualLearner(make_config(method=method, num_tasks=2, max_steps=3, save_steps=2)).train(color_dataset)
    assert len(changes) >= 3 and not any(changes)


@pytest.mark.oldest
@pytest.mark.parametrize("family", ["vit", "dinov2", "timm_vit", "timm_resnet"])
def test_checkpointing_that_is_enabled_on_the_model_is_detected(tmp_path, family):
    args, network = CFlatTurboConfig(str(tmp_path), use_cpu=True), tiny.make_network(family)
    assert not compat.uses_recomputation(args, network)
    network.gradient_checkpointing_enable()
    assert compat.uses_recomputation(args, network)
