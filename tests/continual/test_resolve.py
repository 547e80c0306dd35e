"""A config is data: its defaults are shared, and a resumed run uses those that it stored."""

import json
import pickle
from dataclasses import fields, replace

import pytest

from hf_cflat import CFlatTurboConfig, ContinualConfig, ContinualLearner, InputError
from hf_cflat.continual import hardware
from hf_cflat.continual.plan import plan_run
from hf_cflat.continual.resolve import resolve_config
from hf_cflat.continual.setting_scopes import _SCOPES
from hf_cflat.optim import RuleConfig
from tests import tiny


def test_all_interfaces_share_the_rule_defaults(tmp_path):
    configs = [CFlatTurboConfig(str(tmp_path)), resolve_config(ContinualConfig(str(tmp_path), model_name_or_path="m"))]
    for config in configs:
        assert RuleConfig(**{each.name: getattr(config, each.name) for each in fields(RuleConfig)}) == RuleConfig()


@pytest.mark.parametrize("change", [{"push_to_hub": True}, {"ema_decay": 0.91}, {"lora_rank": 2}, {"method": "icarl"}])
def test_a_setting_changes_no_unrelated_default(tmp_path, change):
    default, changed = (
        resolve_config(ContinualConfig(str(tmp_path), model_name_or_path="m", **settings)).to_dict()
        for settings in ({}, change)
    )
    assert {name for name in default if default[name] != changed[name]} - {"method_options"} == change.keys()


def test_a_run_in_the_output_directory_changes_no_default(make_config, color_dataset, tmp_path):
    def build_config():
        return ContinualConfig(str(tmp_path / "run"), model_name_or_path="m").to_dict()

    expected = build_config()
    ContinualLearner(make_config(method="slca", lean=1, num_tasks=1, max_steps=1)).train(color_dataset)
    assert build_config() == expected


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, "damped_lda"),
        ({"memory_per_class": 5}, "icarl"),
        ({"memory_size": 5, "method": "damped_lda"}, "damped_lda"),
    ],
)
def test_a_memory_size_selects_a_method_with_a_memory(tmp_path, settings, expected):
    assert resolve_config(ContinualConfig(str(tmp_path), model_name_or_path="m", **settings)).method == expected


def test_given_settings_are_those_passed_or_assigned(tmp_path):
    config = ContinualConfig(str(tmp_path), model_name_or_path="m", rho=RuleConfig.rho, bf16=None)
    config.seed = 7
    expected = {"output_dir": str(tmp_path), "model_name_or_path": "m", "rho": RuleConfig.rho, "seed": 7}
    for copy in (config, resolve_config(config), pickle.loads(pickle.dumps(config))):
        assert copy.get_given_settings() == expected
    assert resolve_config(replace(config, lean=1)).lean == 1


def test_every_scoped_name_is_a_setting():
    assert _SCOPES.keys() <= ContinualConfig.__dataclass_fields__.keys()


@pytest.mark.parametrize(
    ("is_native", "launcher_precision", "settings", "expected"),
    [
        (True, "no", {}, "bf16"),
        (False, "no", {}, "no"),
        (True, "no", {"bf16": False}, "no"),
        (False, "no", {"bf16": True}, "bf16"),
        (True, "no", {"fp16": True}, "fp16"),
        (True, "fp16", {}, "fp16"),
    ],
)
def test_bf16_is_on_where_it_is_faster_unless_the_user_chose(
    make_config, monkeypatch, is_native, launcher_precision, settings, expected
):
    monkeypatch.setattr(hardware, "get_cpu_capabilities", lambda: {"avx512_bf16": is_native})
    monkeypatch.setenv("ACCELERATE_MIXED_PRECISION", launcher_precision)
    assert resolve_config(make_config(**{"bf16": None} | settings)).mixed_precision == expected


def test_planning_writes_nothing(make_config, color_dataset, tmp_path, hub):
    plan, state = plan_run(make_config(push_to_hub=True, hub_model_id="me/birds"), color_dataset, None)
    assert len(plan.tasks) == 3 and not state.history
    assert not any(tmp_path.iterdir()) and not hub.repos


@pytest.mark.oldest
def test_a_resumed_run_uses_its_stored_defaults(make_config, color_dataset, tmp_path, caplog):
    ContinualLearner(make_config(output_name="expected", rho=0.02, num_tasks=2)).train(color_dataset)
    with pytest.raises(KeyboardInterrupt):
        config = make_config(rho=0.02, num_tasks=2, save_steps=2)
        ContinualLearner(config, [tiny.InterruptCallback(3)]).train(color_dataset)
    with pytest.raises(InputError, match=r"rho=0\.02, not 0\.05"):  # It was given, and is now omitted.
        ContinualLearner(make_config(num_tasks=2)).train(color_dataset)

    # As if the run had begun under a release whose default was 0.02.
    manifest = json.loads((tmp_path / "run/run.json").read_bytes())
    manifest["unset_settings"].append("rho")
    (tmp_path / "run/run.json").write_text(json.dumps(manifest))
    with pytest.raises(InputError, match=r"rho=0\.02, not 0\.05"):  # Today's default, but given.
        ContinualLearner(make_config(rho=0.05, num_tasks=2)).train(color_dataset)
    recorder = tiny.StartStepRecorder()
    with caplog.at_level("INFO", "hf_cflat"):
        ContinualLearner(make_config(num_tasks=2), [recorder]).train(color_dataset)
    assert recorder.steps == [2, 0] and "rho=0.02" in caplog.text
    tiny.assert_same_tasks(tmp_path / "run/task-1", tmp_path / "expected/task-1")


def test_replace_can_change_the_default_method(tmp_path):
    assert replace(ContinualConfig(str(tmp_path), model_name_or_path="m"), method="der").method == "der"


def test_a_run_resumes_after_a_release_changes_or_adds_an_option(make_config, color_dataset, tmp_path):
    settings = {"method": "damped_lda", "num_tasks": 1, "max_steps": 1}
    ContinualLearner(make_config(**settings)).train(color_dataset)
    manifest = json.loads((tmp_path / "run/run.json").read_bytes())
    manifest["settings"]["method_options"] = stored_options = {"train_backbone": False}
    (tmp_path / "run/run.json").write_text(json.dumps(manifest))
    plan, _ = plan_run(make_config(**settings), color_dataset, None)
    assert plan.args.method_options.items() > stored_options.items()
    with pytest.raises(InputError, match="another run, with method_options"):
        plan_run(make_config(**settings, method_options={"train_backbone": True}), color_dataset, None)
