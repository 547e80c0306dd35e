"""Conversion of flags and YAML entries to the values of dataclass fields."""

import argparse
import json
from collections.abc import Iterable, Sequence
from dataclasses import fields
from pathlib import Path
from typing import Any

from transformers import HfArgumentParser
from transformers.hf_argparser import string_to_bool

from hf_cflat.errors import InputError, add_error_context, wrap_errors
from hf_cflat.settings.entries import Entry
from hf_cflat.settings.parser import ArgumentParser
from hf_cflat.validation import format_suggestion

Settings = dict[str, Any]


def _parse_bool(text: str) -> bool:
    return string_to_bool({"on": "yes", "off": "no"}.get(text.lower(), text))


BOOLEAN_FLAG: dict[str, Any] = {"type": _parse_bool, "nargs": "?", "const": True, "metavar": "BOOL"}
"""The `add_argument` options of a flag that takes a YAML boolean, and means true without a value."""


class _DataclassParser(ArgumentParser, HfArgumentParser):
    def add_argument(self, *names: str, **options: Any) -> argparse.Action:
        """Make the value of every boolean flag optional, and accept choices in any letter case."""
        convert = options.get("type")
        if convert is string_to_bool:
            options |= BOOLEAN_FLAG
        elif "choices" in options and convert:
            options["type"] = lambda text: convert(text.lower())
        return super().add_argument(*names, **options)


class SettingsReader:
    """Parses the settings that the user gave, and leaves out all defaults.

    Args:
        config_classes: The dataclasses whose fields are the settings.
        prog: The program's name, for `--help` and error messages.
        usage: The usage line after the program's name.
        description: The text of `--help` before the flags.
    """

    def __init__(self, config_classes: Sequence[type], prog: str, usage: str, description: str) -> None:
        self.parser = _DataclassParser(
            config_classes,
            prog=prog,
            usage=f"{prog} {usage}",
            description=description,
            formatter_class=argparse.HelpFormatter,
            allow_abbrev=False,
        )
        self.names = [field.name for config_class in config_classes for field in fields(config_class) if field.init]

    def parse_flags(self, argv: Sequence[str], takes_file: bool = False) -> tuple[Settings, Path | None]:
        """Return the values that the flags set, and the positional file argument or None.

        Args:
            argv: The command-line arguments.
            takes_file: Whether one positional argument is valid.
        """
        values, unknown_args = self._parse_without_defaults(argv)
        path = None
        if takes_file and unknown_args and not unknown_args[0].startswith("-"):
            path = Path(unknown_args.pop(0))
        if unknown_args:
            name = unknown_args[0].lstrip("-").partition("=")[0]
            suggestion = format_suggestion(f"--{name}", [f"--{known_name}" for known_name in self.names])
            fix = suggestion or f" See `{self.parser.prog} --help-all`."
            raise InputError(f"{unknown_args[0]} is not a known flag.{fix}")
        return values, path

    def merge_entries(self, entries: Iterable[Entry], flags: Settings, overrides: Iterable[Entry] = ()) -> Settings:
        """Return the settings of three sources. A later source overrides an earlier one.

        Args:
            entries: YAML entries, from the lowest precedence to the highest.
            flags: Values that are already parsed.
            overrides: YAML entries that override both.
        """
        values: Settings = {}
        self._apply_entries(values, entries)
        _update_values(values, flags)
        self._apply_entries(values, overrides)
        return {name: value for name, value in values.items() if name in self.names}

    def _apply_entries(self, values: Settings, entries: Iterable[Entry]) -> None:
        for entry in entries:
            with add_error_context(entry.location):
                parsed, unknown_args = self._parse_without_defaults(entry.flags)
                if unknown_args:
                    raise InputError(f"{entry.name} takes one value, not a list.")
                if not entry.flags:
                    values.pop(entry.name, None)
                _update_values(values, parsed)

    def _parse_without_defaults(self, argv: Sequence[str]) -> tuple[Settings, list[str]]:
        # argparse sets no default for an attribute that the namespace already has.
        unset = argparse.Namespace(**{action.dest: ... for action in self.parser._actions})
        values, unknown_args = self.parser.parse_known_args(argv, unset)
        return {name: value for name, value in vars(values).items() if value is not ...}, unknown_args


def _update_values(values: Settings, overrides: Settings) -> None:
    """Update `values` in place. An override also replaces its key in `first_task`. `method_options` merges by key."""
    with wrap_errors("Cannot read first_task or method_options", 'Write {"name": value}.', ValueError, TypeError):
        if "first_task" in values:
            first_task = dict(json.loads(values["first_task"]))
            values["first_task"] = json.dumps({name: first_task[name] for name in first_task if name not in overrides})
        if "method_options" in values and "method_options" in overrides:
            merged = json.loads(values["method_options"]) | json.loads(overrides["method_options"])
            overrides = overrides | {"method_options": json.dumps(merged)}
    values.update(overrides)
