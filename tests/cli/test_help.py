import re
from dataclasses import fields

import pytest

from hf_cflat import ContinualConfig, InputError
from hf_cflat.cli import main
from hf_cflat.cli.parser import COMMAND_DESCRIPTIONS

SOURCES = ["--model_name_or_path", "--dataset_name"]
FIRST_ARGUMENTS = {
    "train": [*SOURCES, "--output_dir"],
    "learn": [*SOURCES, "--output_dir"],
    "edit": ["--model_name_or_path", "--output_dir"],
    "evaluate": SOURCES,
    "predict": ["IMAGE_OR_DIRECTORY", "--model_name_or_path"],
    "flatness": SOURCES,
    "export": ["--model_name_or_path", "--output_dir"],
    "push": ["RUN"],
    "study": ["--output_dir", *SOURCES],
    "report": ["RUN"],
}
ALWAYS_REJECTED = {
    **dict.fromkeys(("eval_on_start", "load_best_model_at_end", "save_only_model", "auto_find_batch_size"), True),
    **dict.fromkeys(("ignore_data_skip", "save_on_each_node", "bf16_full_eval", "fp16_full_eval"), True),
    **dict.fromkeys(("resume_from_checkpoint", "hub_revision", "deepspeed", "parallelism_config"), "value"),
    **{"eval_strategy": "epoch", "train_sampling_strategy": "sequential", "enable_jit_checkpoint": True},
}
LEARN_ONLY = {"regression_dataset", "reference_dataset", "max_accuracy_drop"}
# Every command that trains, and what it rejects besides.
REJECTED_BY_COMMAND = {
    "train": LEARN_ONLY,
    "learn": set(),
    "study": LEARN_ONLY | {"seed", "overwrite_output_dir", "push_to_hub", "fsdp"},
}


@pytest.fixture
def read_help(capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "100")

    def read_help(*argv):
        with pytest.raises(SystemExit, match="0"):
            main(argv)
        text = capsys.readouterr().out
        return text, re.findall(r"^  ([-\w]+)", text, re.MULTILINE)

    return read_help


@pytest.mark.parametrize("command", COMMAND_DESCRIPTIONS)
def test_help_is_short_and_starts_with_the_required_arguments(read_help, command):
    text, arguments = read_help(command, "--help")
    assert len(text.splitlines()) <= 80 and max(map(len, text.splitlines())) <= 100
    assert arguments[: len(FIRST_ARGUMENTS[command])] == FIRST_ARGUMENTS[command]
    _, all_arguments = read_help(command, "--help-all")
    assert all_arguments[: len(arguments)] == arguments
    assert ("--help-all" in text) == (all_arguments != arguments)


@pytest.mark.parametrize("command", COMMAND_DESCRIPTIONS)
def test_help_all_lists_every_setting_but_the_rejected_ones(read_help, command):
    names = {argument.removeprefix("--") for argument in read_help(command, "--help-all")[1]}
    assert not names & ALWAYS_REJECTED.keys()
    if command in REJECTED_BY_COMMAND:
        settings = {setting.name for setting in fields(ContinualConfig) if setting.init}
        assert settings - names == ALWAYS_REJECTED.keys() | REJECTED_BY_COMMAND[command]


@pytest.mark.parametrize("command", ["evaluate", "flatness"])
def test_command_that_trains_nothing_lists_no_training_setting(read_help, command):
    arguments = set(read_help(command, "--help-all")[1])
    assert {"--class_directory_depth", "--holdout_seed", "--use_cpu", "--config"} <= arguments
    assert not arguments & {"--learning_rate", "--rule", "--memory_size", "--num_tasks", "--push_to_hub", "--fsdp"}


def test_help_all_lists_no_rejected_choice(read_help):
    text, _ = read_help("train", "--help-all")
    assert "--save_strategy {no,steps,epoch}" in text and "adafactor" in text and "lomo" not in text


@pytest.mark.parametrize(("name", "value"), ALWAYS_REJECTED.items())
def test_an_unlisted_setting_is_rejected(name, value):
    with pytest.raises(InputError, match=name):
        ContinualConfig(model_name_or_path="model", **{name: value})
