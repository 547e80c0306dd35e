import signal

import pytest
import transformers as hf
from huggingface_hub.errors import HfHubHTTPError

from hf_cflat import Interrupted
from tests import tiny
from tests.hub_server import TOKEN

REPO_ID = "me/model"
PUSH_SETTINGS = {"push_to_hub": True, "hub_model_id": REPO_ID, "save_strategy": "steps", "save_steps": 2}
MODEL_FILES = {"config.json", "model.safetensors", "training_args.bin"}


@pytest.mark.oldest
def test_fine_tuning_script_pushes_its_own_files_and_no_token(make_trainer, hub, tmp_path, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "hf_notAccepted")  # So that only hub_token can authorize the requests.
    trainer = make_trainer(
        tiny.make_network(),
        trainer_options={"processing_class": hf.ViTImageProcessor()},
        hub_token=TOKEN,
        hub_strategy="checkpoint",
        **PUSH_SETTINGS,
    )
    (tmp_path / "out/.env").write_text("PASSWORD=1")
    metrics = trainer.train().metrics
    repo = hub.repos[REPO_ID]
    assert b'"global_step": 4' in repo.get_files()["last-checkpoint/trainer_state.json"]
    trainer.save_model()
    trainer.save_metrics("train", metrics)
    trainer.save_state()
    trainer.push_to_hub(tags="vision")

    files = repo.get_files()
    other_files = {
        "README.md",
        "preprocessor_config.json",
        "trainer_state.json",
        "all_results.json",
        "train_results.json",
    }
    assert {name for name in files if not name.startswith("last-checkpoint/")} == MODEL_FILES | other_files
    assert repo.private and b"- vision" in files["README.md"]
    uploaded_contents = [content for commit in repo.commits.values() for content in commit.values()]
    for content in [*uploaded_contents, *tiny.read_files(tmp_path / "out").values()]:
        assert TOKEN.encode() not in content
    assert not any((tmp_path / "out").glob("_*"))
    tiny.assert_same_weights(hf.ViTForImageClassification.from_pretrained(REPO_ID, token=TOKEN), trainer.model)


@pytest.mark.parametrize(
    ("strategy", "expected_names"),
    [("end", set()), ("every_save", MODEL_FILES), ("all_checkpoints", MODEL_FILES | {"checkpoint-2", "checkpoint-4"})],
)
def test_hub_strategy_selects_the_uploads_during_training(run_trainer, hub, strategy, expected_names):
    settings = {"hub_strategy": strategy, "hub_always_push": True, "hub_private_repo": False, "save_total_limit": 1}
    run_trainer(tiny.make_network(), **PUSH_SETTINGS, **settings)
    assert {name.partition("/")[0] for name in hub.repos[REPO_ID].get_files()} == expected_names
    assert not hub.repos[REPO_ID].private


def test_failed_upload_is_logged_during_training_and_raised_afterwards(run_trainer, hub, caplog):
    hub.failures = {"create_commit": 403}
    trainer = run_trainer(tiny.make_network(), **PUSH_SETTINGS)
    with pytest.raises(HfHubHTTPError, match="403"):
        trainer.push_to_hub()
    assert "A background upload failed" in caplog.text and trainer.state.global_step == 4
    hub.failures.clear()
    trainer.push_to_hub(blocking=False).result()
    assert set(hub.repos[REPO_ID].get_files()) == MODEL_FILES | {"README.md"}


def test_signal_saves_without_starting_an_upload(run_trainer, hub, tmp_path):
    options = {"callbacks": [tiny.SignalCallback(signal.SIGTERM, 1)]}
    with pytest.raises(Interrupted):
        run_trainer(tiny.make_network(), trainer_options=options, **PUSH_SETTINGS)
    assert [path.name for path in (tmp_path / "out").iterdir()] == ["checkpoint-1"]
    assert hub.repos[REPO_ID].get_files() == {}
