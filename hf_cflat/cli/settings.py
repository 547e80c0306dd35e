"""Parsing for the subcommands that take the settings of `train`, as flags or in a `--config` file."""

from collections.abc import Sequence
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import TypeVar

from hf_cflat.cli.help import build_help_layout
from hf_cflat.cli.parser import COMMAND_DESCRIPTIONS, add_method_file_argument, run_method_file
from hf_cflat.continual import ContinualConfig, ContinualLearner
from hf_cflat.errors import InputError
from hf_cflat.settings.entries import read_entries
from hf_cflat.settings.parser import HelpLayout
from hf_cflat.settings.reader import Settings, SettingsReader

Config = TypeVar("Config")


@dataclass
class _RevisionConfig:
    revision: str | None = field(
        default=None, metadata={"help": "The task of a Hub repo, such as task-0.", "aliases": ["--model_revision"]}
    )


def parse_settings(
    config_class: type[Config], argv: Sequence[str], prog: str, description: str, required: Sequence[str]
) -> Config:
    """Build a config from the flags and the `--config` file. A flag overrides the file.

    Args:
        config_class: The dataclass to build.
        argv: The command-line arguments.
        prog: The program's name, for `--help` and error messages.
        description: The text of `--help` before the flags.
        required: The settings that must be given.
    """
    layout = build_help_layout("train", required)
    return config_class(**_parse_given_settings([config_class], argv, prog, description, layout))


def parse_saved_task_settings(
    command: str, argv: Sequence[str], required: Sequence[str] = (), config_classes: Sequence[type] = ()
) -> Settings:
    """Return the settings that the user gave to a subcommand that loads a saved task.

    Args:
        command: The subcommand's name.
        argv: Its arguments.
        required: The settings that must be given, besides the task and the dataset.
        config_classes: Dataclasses with the subcommand's own settings.
    """
    description = (
        f"{COMMAND_DESCRIPTIONS[command]} "
        "model_name_or_path is a task directory or a Hub repo, whose settings are the defaults."
    )
    own_settings = [setting.name for config_class in config_classes for setting in fields(config_class)]
    return _parse_given_settings(
        [*config_classes, _RevisionConfig, ContinualConfig],
        argv,
        f"hf-cflat {command}",
        description,
        build_help_layout(command, ["model_name_or_path", "dataset_name", *required], own_settings),
    )


def load_learner(settings: Settings) -> ContinualLearner:
    """Load the saved task that `model_name_or_path` names.

    Args:
        settings: The result of `parse_saved_task_settings`. They override the task's own settings.
    """
    overrides = dict(settings)
    return ContinualLearner.from_pretrained(overrides.pop("model_name_or_path"), **overrides)


def _parse_given_settings(
    config_classes: Sequence[type], argv: Sequence[str], prog: str, description: str, layout: HelpLayout
) -> Settings:
    usage = " ".join([*(f"--{name} {name.partition('_')[0].upper()}" for name in layout.required), "[...]"])
    reader = SettingsReader(config_classes, prog, usage, description)
    reader.parser.help_layout = layout
    add_method_file_argument(reader.parser)
    reader.parser.add_argument(
        "--config", type=Path, metavar="FILE", help="A YAML file of settings, named as the flags are."
    )
    flags, _ = reader.parse_flags(argv)
    entries = read_entries(flags["config"], reader.names) if "config" in flags else []
    settings = reader.merge_entries(entries, flags)
    missing_flags = [f"--{name}" for name in layout.required if not settings.get(name)]
    if missing_flags:
        raise InputError(f"Missing {', '.join(missing_flags)}. Give each as a flag, or in the --config file.")
    run_method_file(flags.get("method_file"))
    return settings
