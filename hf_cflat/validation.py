"""Validation of settings against ranges and choices."""

import math
from collections.abc import Callable, Collection
from difflib import get_close_matches
from typing import NamedTuple

from hf_cflat.errors import InputError


class Range(NamedTuple):
    """The valid values of a numeric setting.

    Args:
        description: The valid values, as an error message states them.
        predicate: Returns whether a value is valid.
    """

    description: str
    predicate: Callable[[float], bool]


FINITE = Range("a finite number", math.isfinite)
POSITIVE = Range("a number above 0", lambda value: 0 < value < math.inf)
NON_NEGATIVE = Range("a number of 0 or more", lambda value: 0 <= value < math.inf)
BELOW_ONE = Range("a number from 0 to below 1", lambda value: 0 <= value < 1)
FRACTION = Range("a number above 0 and at most 1", lambda value: 0 < value <= 1)
COUNT = Range("an integer of 1 or more", lambda value: value >= 1 and isinstance(value, int))
COUNT_OR_ZERO = Range("an integer of 0 or more", lambda value: value >= 0 and isinstance(value, int))
SEED = Range("an integer from 0 to 2**32 - 1", lambda value: 0 <= value < 2**32 and isinstance(value, int))


def check_ranges(settings: object, **ranges: Range) -> None:
    """Raise `InputError` for the first setting that is out of range. None means unset, and is valid.

    Args:
        settings: The object whose attributes are checked.
        ranges: The valid range of each attribute, by name.
    """
    for name, valid in ranges.items():
        value = getattr(settings, name)
        if value is not None and not (isinstance(value, int | float) and valid.predicate(value)):
            raise InputError(f"{name}={value!r} is out of range. Use {valid.description}.")


def check_choice(name: str, value: object, choices: Collection[str]) -> None:
    """Raise `InputError` unless a setting has one of the valid values.

    Args:
        name: The setting's name, for the message.
        value: Its value.
        choices: The valid values.
    """
    if value not in choices:
        raise InputError(f"{name}={value!r} is unknown. Use one of: {', '.join(choices)}.")


def format_suggestion(name: str, known_names: Collection[str]) -> str:
    """Return a sentence that suggests the closest known name, or an empty string if none is close.

    Args:
        name: The unknown name.
        known_names: The valid names.
    """
    return "".join(f" Did you mean {match}?" for match in get_close_matches(name, known_names, n=1))
