"""An explicit class order, given as class names or as label indices."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence, Set

from hf_cflat.data.class_names import match_names
from hf_cflat.data.files import format_name_sample
from hf_cflat.errors import InputError
from hf_cflat.validation import format_suggestion


def normalize_class_order(class_order: object) -> list[str] | None:
    """Return the setting `class_order` as a list of strings, which is how flags and YAML give it.

    Args:
        class_order: None, or a list, tuple, range, array or tensor of class names or label indices.
    """
    if class_order is None:
        return None
    entries = class_order.tolist() if hasattr(class_order, "tolist") else class_order
    is_ordered = isinstance(entries, Iterable) and not isinstance(entries, str | bytes | Set | Mapping)
    entries = list(entries) if is_ordered else []  # type: ignore[arg-type]
    if not entries or not all(isinstance(entry, str | int) for entry in entries):
        raise InputError(f"class_order={class_order!r} is invalid. Give a list of class names or of label indices.")
    return [str(entry) for entry in entries]


def resolve_class_order(class_order: Sequence[str], class_names: Sequence[str], exact: bool) -> list[str]:
    """Return a dataset's classes in the requested order. Entries are read as names first, and then as indices.

    Args:
        class_order: The result of `normalize_class_order`.
        class_names: The dataset's classes, in its own order.
        exact: Whether names match only if they are spelled identically.

    Raises:
        InputError: `class_order` does not list every class exactly once.
    """
    matches = match_names(class_order, class_names, exact)
    known_names = set(class_names)
    unknown_entries = [entry for entry in class_order if matches[entry] not in known_names]
    if unknown_entries and all(entry.isdecimal() for entry in class_order):
        matches = {entry: class_names[int(entry)] for entry in class_order if int(entry) < len(class_names)}
        unknown_entries = [entry for entry in class_order if entry not in matches]
    if unknown_entries:
        fix = format_suggestion(unknown_entries[0], class_names) or (
            f" Give only names, such as {class_names[0]!r}, or only indices from 0 to {len(class_names) - 1}."
        )
        raise InputError(f"class_order has {unknown_entries[0]!r}, which is not a class of the training images.{fix}")
    ordered_names = [matches[entry] for entry in class_order]
    counts = Counter(ordered_names)
    name, count = counts.most_common(1)[0]
    if count > 1:
        raise InputError(f"class_order lists the class {name!r} {count} times. List each class once.")
    missing_names = [name for name in class_names if name not in counts]
    if missing_names:
        raise InputError(
            f"class_order lacks {len(missing_names)} of the {len(class_names)} classes: "
            f"{format_name_sample(missing_names)}. List all. To learn only the first ones, also set num_tasks and "
            "classes_per_task."
        )
    return ordered_names
