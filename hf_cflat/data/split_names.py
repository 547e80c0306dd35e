"""Recognition of split names, in dataset keys and in the names of directories and label files."""

import re
from collections.abc import Iterable
from functools import lru_cache

TRAIN = "train"
TEST = "test"
VALIDATION = "validation"
UNLABELED = "unlabeled"

SPLIT_SPELLINGS = {
    TRAIN: ("train", "training"),
    TEST: ("test", "testing", "eval", "evaluation"),
    VALIDATION: ("validation", "valid", "val", "dev"),
}
_SPLIT_BY_SPELLING = {spelling: split for split, spellings in SPLIT_SPELLINGS.items() for spelling in spellings}
_SPLIT_BY_WORD = _SPLIT_BY_SPELLING | dict.fromkeys(
    ("pred", "predict", "prediction", "predictions", "unlabeled", "unlabelled"), UNLABELED
)
# Words that describe a container of images, and never a class.
_GENERIC_WORDS = {
    *("image", "images", "img", "imgs", "jpg", "jpeg", "png", "files", "labels", "annotations", "metadata"),
    *("data", "dataset", "set", "split", "seg", "archive", "photos", "pictures"),
}
_CAMEL_CASE_BOUNDARY = re.compile(r"(?<=[a-z])(?=[A-Z])")
_JOINED_WORDS = re.compile(rf"({'|'.join(_SPLIT_BY_WORD)})({'|'.join(sorted(_GENERIC_WORDS))})")


def get_standard_split(name: str) -> str:
    """Return the standard name of a split: `validation` for `Val`. Any other name is returned unchanged.

    Args:
        name: A split name.
    """
    return _SPLIT_BY_SPELLING.get(name.lower(), name)


def is_generic_name(name: str) -> bool:
    """Return whether a directory name only describes a container, as `images` and `data_2` do.

    Args:
        name: A directory name.
    """
    words = _split_words(name)
    return bool(words) and _GENERIC_WORDS.issuperset(words)


def has_split_word(name: str) -> bool:
    """Return whether any word of a directory name is a split's name, as in `asl_train` and `bullet_train`.

    Args:
        name: A directory name.
    """
    return any(word in _SPLIT_BY_WORD for word in _split_words(name))


def detect_splits(names: Iterable[str]) -> dict[str, str]:
    """Return the standard split of each name that denotes one.

    A split word counts alone or with generic words (`train_images`, `TestSet`, `val2017`). With other words it counts
    only in a pair, such as `asl_train` and `asl_test`, so `bullet_train` and `test tube` are not splits.

    Args:
        names: The names of sibling directories or files, without extensions.
    """
    splits_by_qualifier: dict[tuple[str, ...], dict[str, str]] = {}
    for name in names:
        words = _split_words(name)
        split_words = [word for word in words if word in _SPLIT_BY_WORD]
        if len(split_words) == 1:
            qualifier = tuple(word for word in words if word not in _SPLIT_BY_WORD and word not in _GENERIC_WORDS)
            splits_by_qualifier.setdefault(qualifier, {})[name] = _SPLIT_BY_WORD[split_words[0]]
    splits: dict[str, str] = {}
    for qualifier, group in splits_by_qualifier.items():
        if not qualifier or {TRAIN} < set(group.values()):
            splits |= group
    return splits


@lru_cache(maxsize=4096)
def _split_words(name: str) -> tuple[str, ...]:
    """Return the lower-case words of a name, without digits and punctuation."""
    words: list[str] = []
    for word in re.findall(r"[^\W\d_]+", _CAMEL_CASE_BOUNDARY.sub(" ", name).lower()):
        joined = _JOINED_WORDS.fullmatch(word)
        words += joined.groups() if joined else [word]
    return tuple(words)
