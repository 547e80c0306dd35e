import json
import signal
import stat
from functools import partial
from pathlib import Path

import peft
import pytest
import torch
import transformers as hf
from safetensors.torch import load_file
from torch import nn
from torch.nn.functional import cross_entropy

from hf_cflat import InputError, Interrupted
from hf_cflat.serialization import write_tensors
from hf_cflat.trainer.checkpoints import MANIFEST_NAME, write_manifest
from tests import tiny


def make_lora_model(seed):
    base_model = tiny.make_network()
    torch.manual_seed(seed)
    return peft.get_peft_model(base_model, peft.LoraConfig(r=2, target_modules=["q_proj"], lora_dropout=0.1))


def make_model_with_custom_head(seed):
    model = tiny.make_network(seed=seed)
    model.classifier = nn.Sequential(nn.Dropout(0.1), nn.Linear(16, 3))
    return model


class PlainModule(nn.Module):
    def __init__(self, seed):
        super().__init__()
        torch.manual_seed(seed)
        self.linear = nn.Linear(3, 3)

    def forward(self, pixel_values, labels):
        return {"loss": cross_entropy(self.linear(pixel_values.mean((2, 3))), labels)}


MODEL_FACTORIES = {
    **{family: partial(tiny.make_network, family) for family in tiny.FAMILIES},
    "lora": make_lora_model,
    "custom_head": make_model_with_custom_head,
    "plain_module": PlainModule,
}


def resume_training(trainer, checkpoint=True):
    """Return the step at which training started."""
    recorder = tiny.StartStepRecorder()
    trainer.add_callback(recorder)
    trainer.train(checkpoint)
    return recorder.steps[0]


@pytest.mark.parametrize("model_name", MODEL_FACTORIES)
def test_resume_into_other_weights_is_bit_equal(make_trainer, run_trainer, model_name, tmp_path):
    make_model = MODEL_FACTORIES[model_name]
    settings = {"num_train_epochs": 3, "save_strategy": "steps", "save_steps": 6, "trigger_threshold": 0}
    settings |= {"optim": "adamw_torch", "learning_rate": 1e-3}
    expected = run_trainer(make_model(0), **settings)
    checkpoint = tmp_path / "out/checkpoint-6"
    state = load_file(checkpoint / "cflat_state.safetensors")
    assert state["counts.steps"] == 6 and state["sharpness_gate.mean"].dtype == torch.float64
    for name, weight in expected.rule.weights.items():
        assert state[f"g_vs.{name}"].shape == state[f"g_vf.{name}"].shape == weight.shape

    resumed = make_trainer(make_model(1), **settings)
    assert resume_training(resumed, str(checkpoint)) == 6
    tiny.assert_same_weights(resumed.model, expected.model)
    torch.testing.assert_close(resumed.rule.state_dict(), expected.rule.state_dict(), atol=0, rtol=0)


@pytest.mark.oldest
def test_resume_translates_the_weight_names_of_another_transformers_release(make_trainer, run_trainer, tmp_path):
    settings = {"save_strategy": "steps", "save_steps": 2}
    expected = run_trainer(tiny.make_network("dinov2"), **settings)
    query_names = {"attention.q_proj": "attention.attention.query", "attention.attention.query": "attention.q_proj"}
    current_name = next(name for name in query_names if any(name in key for key in expected.model.state_dict()))
    checkpoint = tmp_path / "out/checkpoint-2"
    for path in checkpoint.glob("*.safetensors"):
        tensors = {
            key.replace(current_name, query_names[current_name]): t.clone() for key, t in load_file(path).items()
        }
        write_tensors(path, tensors)
    (checkpoint / MANIFEST_NAME).unlink()
    write_manifest(checkpoint)
    resumed = make_trainer(tiny.make_network("dinov2", seed=1), **settings)
    assert resume_training(resumed, str(checkpoint)) == 2
    tiny.assert_same_weights(resumed.model, expected.model)


@pytest.mark.oldest
def test_resume_at_the_last_step_takes_no_further_step(make_trainer, run_trainer):
    settings = {"max_steps": 3, "save_strategy": "steps", "lr_scheduler_type": "constant"}
    expected = run_trainer(tiny.make_network(), **settings)
    resumed = make_trainer(tiny.make_network(seed=1), **settings)
    assert resume_training(resumed) == resumed.state.global_step == 3
    tiny.assert_same_weights(resumed.model, expected.model)
    with pytest.raises(InputError, match="does not exist in this model"):
        make_trainer(tiny.make_network(num_hidden_layers=1), **settings).train(resume_from_checkpoint=True)


@pytest.mark.parametrize("name", ["cflat_state.safetensors", "optimizer.pt"])
def test_incomplete_checkpoint_is_rejected(make_trainer, run_trainer, tmp_path, name):
    run_trainer(tiny.make_network(), save_strategy="epoch")
    (tmp_path / "out/checkpoint-4" / name).unlink()
    with pytest.raises(InputError, match=name):
        make_trainer(tiny.make_network()).train(resume_from_checkpoint=True)


def test_one_changed_byte_in_any_file_is_rejected(make_trainer, run_trainer, tmp_path):
    run_trainer(tiny.make_network(), save_strategy="epoch")
    checkpoint = tmp_path / "out/checkpoint-4"
    paths = sorted(set(checkpoint.iterdir()) - {checkpoint / MANIFEST_NAME})
    assert {"model.safetensors", "optimizer.pt", "rng_state.pth"} < {path.name for path in paths}
    trainer = make_trainer(tiny.make_network())
    for path in paths:
        content = path.read_bytes()
        path.write_bytes(content[:-1] + bytes([content[-1] ^ 1]))
        with pytest.raises(InputError, match=f"its {path.name} does not match its checksum"):
            trainer.train(str(checkpoint))
        path.write_bytes(content)


@pytest.mark.parametrize("family", ["vit", "dinov2"])
def test_best_model_is_loaded_completely(run_trainer, family):
    scores = iter([2.0, 1.0])
    trainer = run_trainer(
        tiny.make_network(family),
        trainer_options={"eval_dataset": tiny.make_examples(4), "compute_metrics": lambda _: {"score": next(scores)}},
        load_best_model_at_end=True,
        metric_for_best_model="score",
        eval_strategy="epoch",
        save_strategy="epoch",
        num_train_epochs=2,
    )
    best_checkpoint = Path(trainer.state.best_model_checkpoint)
    assert json.loads((best_checkpoint / "trainer_state.json").read_text())["epoch"] == 1
    tiny.assert_same_weights(trainer.model, type(trainer.model).from_pretrained(best_checkpoint))


def test_saved_weights_have_the_mode_of_other_files(make_trainer, tmp_path):
    make_trainer(tiny.make_network()).save_model()
    modes = {stat.S_IMODE((tmp_path / "out" / name).stat().st_mode) for name in ("model.safetensors", "config.json")}
    assert len(modes) == 1


@pytest.mark.oldest
def test_signal_saves_a_checkpoint_and_resume_skips_a_corrupt_one(make_trainer, run_trainer, tmp_path, caplog):
    settings = {"num_train_epochs": 2, "save_strategy": "steps", "save_steps": 3, "save_total_limit": 2}
    options = {"callbacks": [tiny.SignalCallback(signal.SIGTERM, 5)]}
    with pytest.raises(Interrupted):
        run_trainer(tiny.make_network(), trainer_options=options, **settings)
    assert sorted(path.name for path in (tmp_path / "out").iterdir()) == ["checkpoint-3", "checkpoint-5"]
    (tmp_path / "out/checkpoint-5/model.safetensors").write_bytes(b"")
    with pytest.raises(InputError, match=r"model\.safetensors has 0 bytes"):
        make_trainer(tiny.make_network(), **settings).train(str(tmp_path / "out/checkpoint-5"))
    resumed = make_trainer(tiny.make_network(seed=1), **settings)
    assert resume_training(resumed) == 3
    assert f"Skipping {tmp_path / 'out/checkpoint-5'}" in caplog.text
    tiny.assert_same_weights(resumed.model, run_trainer(tiny.make_network(), **settings).model)


def test_signal_during_evaluation_saves_without_finishing_it(make_trainer, run_trainer):
    class EvaluationSignal(hf.TrainerCallback):
        batch_count = 0

        def on_prediction_step(self, *args, **kwargs):
            self.batch_count += 1
            signal.raise_signal(signal.SIGTERM)

    settings = {"num_train_epochs": 2, "eval_strategy": "epoch"}
    options, callback = {"eval_dataset": tiny.make_examples()}, EvaluationSignal()
    make_model = make_model_with_custom_head
    with pytest.raises(Interrupted):
        run_trainer(make_model(0), trainer_options=options | {"callbacks": [callback]}, **settings)
    assert callback.batch_count == 1
    resumed = make_trainer(make_model(1), trainer_options=options, **settings)
    assert resume_training(resumed) == 4
    tiny.assert_same_weights(resumed.model, run_trainer(make_model(0), trainer_options=options, **settings).model)


@pytest.mark.parametrize("optimizer_settings", [{"optim": "adamw_torch"}, {"optim_args": "momentum=0.9"}], ids=str)
def test_msam_resumes_bit_equal_from_the_optimizer_state(make_trainer, run_trainer, optimizer_settings, tmp_path):
    settings = {"rule": "msam", "max_steps": 6, "save_strategy": "steps", "save_steps": 3, **optimizer_settings}
    expected = run_trainer(tiny.make_network(), **settings)
    resumed = make_trainer(tiny.make_network(seed=1), **settings)
    assert resume_training(resumed, str(tmp_path / "out/checkpoint-3")) == 3
    tiny.assert_same_weights(resumed.model, expected.model)
    assert resumed.rule.counts.shortcuts == 5 and list(resumed.rule.space.buffers) == ["origin"]
