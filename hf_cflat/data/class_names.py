"""The one normalization under which class names are compared, and the labels that are not class names."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence

from hf_cflat.errors import InputError

_NUMBER = re.compile(r"-?\d+(\.\d+)?")
_ZERO_FRACTION = re.compile(r"^(-?\d+)[.,]0{1,2}$")
_ZERO_WIDTH_CHARACTERS = dict.fromkeys(map(ord, "\u00ad\u200b\u200e\u200f\u2060\ufeff"))
# The placeholders of datasets, data frames and spreadsheets. NA, None and null can be class names.
_MISSING_LABEL = re.compile(r"|-1(\.0+)?|NaN|<NA>|#?N/A|#[A-Z/0]+[!?]|(?i:unlabell?ed)")
# Among class indices, these are more likely to be missing values than classes.
_MISSING_INDEX = re.compile(r"NA|nan|null|NULL|\?|-(99+|100)(\.0+)?")
_CLASS_INDEX = re.compile(r"(0|[1-9]\d*)(\.0+)?")
_INNER_SEPARATOR = re.compile(r"(?<=[^\W_])[ _-]+(?=[^\W\d_])")
_FINAL_PERIOD = re.compile(r"(?<=[^\W\d_])\.$")
_LIST_PUNCTUATION = str.maketrans("", "", "[](){}'\"")
_LIST_SEPARATOR = re.compile(r"[,;|]")
_WORD_SEPARATOR = re.compile(r"\s+and\s+|[\s/+&]+")


def normalize_nfc(name: str) -> str:
    """Return `name` with composed accents. macOS may store an accent as a letter and a combining mark.

    Args:
        name: A class name or a path.
    """
    return unicodedata.normalize("NFC", name)


def clean_name(name: str) -> str:
    """Return `name` in NFC, without outer whitespace or zero-width characters, and with single inner spaces.

    Args:
        name: A class or domain name.
    """
    return " ".join(normalize_nfc(name.translate(_ZERO_WIDTH_CHARACTERS)).split()) or name


def sort_names(names: Iterable[str]) -> list[str]:
    """Return `names` sorted by numeric value if all are numbers, and as strings otherwise.

    Args:
        names: Class or domain names.
    """
    sorted_names = sorted(names)
    return sorted(sorted_names, key=float) if all(map(_NUMBER.fullmatch, sorted_names)) else sorted_names


def match_names(names: Sequence[str], known_names: Sequence[str], exact: bool) -> dict[str, str]:
    """Map each name to the known name that it denotes, or else to the canonical spelling of a new name.

    An exact match comes first. Otherwise names match across letter case, whitespace, `_` or `-` between words, a final
    period, Unicode forms and a zero fraction (`1.0` and `1`). Single letters keep their case if either list has one in
    both cases, as character datasets do.

    Args:
        names: The spellings in a dataset. Of equivalent new names, the first becomes the canonical one.
        known_names: The names that a model or another split has.
        exact: Match only across NFC and NFD.

    Raises:
        InputError: A name has no exact match, and is equivalent to several known names.
    """
    known_by_nfc = {normalize_nfc(name): name for name in known_names}
    if exact:
        return {name: known_by_nfc.get(normalize_nfc(name), name) for name in names}
    has_cased_letters = _has_letter_in_both_cases(names) or _has_letter_in_both_cases(known_names)

    def get_key(name: str) -> str:
        key = _ZERO_FRACTION.sub(r"\1", clean_name(unicodedata.normalize("NFKC", name)))
        key = _FINAL_PERIOD.sub("", _INNER_SEPARATOR.sub(" ", key))
        return key if has_cased_letters and len(key) == 1 else unicodedata.normalize("NFKC", key.casefold())

    names_by_key = defaultdict(list)
    for name in dict.fromkeys(known_names):
        names_by_key[get_key(name)].append(name)
    matches = {}
    for name in names:
        if normalize_nfc(name) in known_by_nfc:
            matches[name] = known_by_nfc[normalize_nfc(name)]
            continue
        candidates = names_by_key.setdefault(get_key(name), [clean_name(name)])
        candidates = [candidate for candidate in candidates if candidate == clean_name(name)] or candidates
        if len(candidates) > 1:
            raise InputError(
                f"{name!r} could be {' or '.join(map(repr, candidates))}, which the model distinguishes. "
                "Use one of those spellings, or set exact_class_names to treat it as another class."
            )
        matches[name] = candidates[0]
    return matches


def _has_letter_in_both_cases(names: Iterable[str]) -> bool:
    letters = {name for name in map(clean_name, names) if len(name) == 1}
    return any(letter.swapcase() != letter and letter.swapcase() in letters for letter in letters)


def is_missing_label(name: str) -> bool:
    """Return whether a label is a placeholder for an unlabeled row, such as `-1`, `NaN` or `#N/A`.

    Args:
        name: The label as text.
    """
    return bool(_MISSING_LABEL.fullmatch(name.strip()))


def find_ambiguous_placeholder(names: Collection[str]) -> str | None:
    """Return the first label that could be either a class or the placeholder of an unlabeled row, or None.

    Args:
        names: The distinct labels of a column.
    """
    if "-1" in names and (set(names) == {"-1", "1"} or "-2" in names):
        return "-1"
    others = [name for name in names if not _CLASS_INDEX.fullmatch(name) and not is_missing_label(name)]
    is_ambiguous = 0 < len(others) < len(names) and all(map(_MISSING_INDEX.fullmatch, others))
    return others[0] if is_ambiguous else None


def find_compound_label(names: Collection[str]) -> str | None:
    """Return the first label that lists several labels, or None.

    `cat,dog` is compound if either part is a label by itself, and `cat dog` or `cat/dog` if both are. So
    `tench, Tinca tinca` and `barn owl` are ordinary names. Brackets and quotes are ignored.

    Args:
        names: The distinct values of a text column.
    """
    key_by_name = {name: clean_name(name).casefold().translate(_LIST_PUNCTUATION) for name in names}
    keys = set(key_by_name.values())
    for name, key in key_by_name.items():
        items = {item.strip() for item in _LIST_SEPARATOR.split(key)} - {""}
        words = set(_WORD_SEPARATOR.split(key)) - {""}
        if _ZERO_FRACTION.match(key) and not items <= keys:  # A decimal comma, as in 1,0.
            continue
        if (len(items) > 1 and items & keys) or (len(words) > 1 and words <= keys):
            return name
    return None
