"""An argument parser that imports neither transformers nor torch."""

import argparse
import copy
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NoReturn

from hf_cflat.errors import InputError

_METAVARS: dict[object, str] = {int: "N", float: "X"}


@dataclass(frozen=True)
class HelpLayout:
    """Selects the flags of `--help` and `--help-all`, by their settings' names.

    Args:
        required: Shown first, after the arguments that argparse itself requires.
        common: Shown next, in this order. Only `--help-all` shows the others. None means all flags.
        hidden: Shown by neither. They are still parsed, so that the error of a rejected one can give the reason.
        rejected_choices: The choices that neither shows, of settings that are shown.
        help_texts: Replacements for the settings' own help.
    """

    required: Sequence[str] = ()
    common: Sequence[str] | None = None
    hidden: Collection[str] = ()
    rejected_choices: Mapping[str, Collection[str]] = field(default_factory=dict)
    help_texts: Mapping[str, str] = field(default_factory=dict)


class _HelpAllAction(argparse.Action):
    def __call__(self, parser: Any, *args: object, **kwargs: object) -> None:
        print(parser.format_help(shows_all=True), end="")
        parser.exit()


class ArgumentParser(argparse.ArgumentParser):
    """Has a short `--help` and a `--help-all`. Raises a one-line `InputError` where `argparse` would exit.

    Args:
        *args: Passed to `argparse.ArgumentParser`.
        **kwargs: Passed to `argparse.ArgumentParser`.
    """

    help_layout = HelpLayout()

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.add_argument(
            "--help-all", action=_HelpAllAction, nargs=0, default=argparse.SUPPRESS, help=argparse.SUPPRESS
        )

    def error(self, message: str) -> NoReturn:
        """See `argparse.ArgumentParser.error`."""
        raise InputError(f"{message}. See `{self.prog} --help`.")

    def format_help(self, shows_all: bool = False) -> str:
        """Return the help, with the required arguments first.

        Args:
            shows_all: Whether to include the flags that `help_layout` omits from `--help`.
        """
        layout = self.help_layout
        hidden_names = {"help", "help_all", *layout.hidden}
        actions = [action for action in self._actions if action.dest not in hidden_names]
        required = [action for action in actions if action.required or not action.option_strings]
        required += _select_actions(actions, layout.required)
        optional = [action for action in actions if action not in required]
        common = optional if layout.common is None else _select_actions(optional, layout.common)
        others = [action for action in optional if action not in common]
        sections = {"required": required, "options": common, "other options": others if shows_all else []}

        formatter = argparse.HelpFormatter(self.prog, max_help_position=36)
        formatter.add_usage(self.usage, [*required, *common], self._mutually_exclusive_groups)
        formatter.add_text(self.description)
        for title, section in sections.items():
            formatter.start_section(title)
            formatter.add_arguments([_abbreviate_action(action, layout) for action in section])
            formatter.end_section()
        if others and not shows_all:
            formatter.add_text(f"`{self.prog} --help-all` lists all flags.")
        return formatter.format_help()


def _select_actions(actions: Sequence[argparse.Action], names: Sequence[str]) -> list[argparse.Action]:
    """Return the first action of each name. A boolean that defaults to true has a second one, `--no_NAME`."""
    actions_by_name = {action.dest: action for action in reversed(actions)}
    return [actions_by_name[name] for name in names if name in actions_by_name]


def _abbreviate_action(action: argparse.Action, layout: HelpLayout) -> argparse.Action:
    """Return a copy for display, without the hyphenated spelling of its flag, and with a short metavar."""
    action = copy.copy(action)
    spellings = action.option_strings
    action.option_strings = [flag for flag in spellings if "-" not in flag[2:]] or spellings
    action.help = layout.help_texts.get(action.dest, action.help)
    if action.choices:
        rejected_choices = layout.rejected_choices.get(action.dest, ())
        action.choices = [choice for choice in action.choices if choice not in rejected_choices]
    if spellings and not (action.metavar or action.choices):
        action.metavar = _METAVARS.get(action.type, "VALUE")
    return action
