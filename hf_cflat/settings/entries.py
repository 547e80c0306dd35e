"""Conversion of YAML settings to command-line flags, so that one parser validates both."""

import json
from collections.abc import Collection, Iterable
from pathlib import Path
from typing import NamedTuple

import yaml

from hf_cflat.errors import InputError
from hf_cflat.validation import format_suggestion

NodePair = tuple[yaml.Node, yaml.Node]


class Entry(NamedTuple):
    """One setting in a YAML file.

    Args:
        location: The file and the line, for error messages.
        name: The setting's name.
        flags: The equivalent flags. An empty list resets the setting to its default.
    """

    location: str
    name: str
    flags: list[str]


class Bundle(NamedTuple):
    """The settings of one YAML mapping.

    Args:
        inherited: The entries of the files that it names in `extends`.
        own: Its own entries.
    """

    inherited: list[Entry]
    own: list[Entry]

    @property
    def entries(self) -> list[Entry]:
        """All entries, from the lowest precedence to the highest."""
        return [*self.inherited, *self.own]


def read_yaml(path: Path) -> yaml.Node | None:
    """Return a file's root node, or None if it is empty. Nodes keep scalars as text, so `no` does not become false.

    Args:
        path: The YAML file.
    """
    try:
        return yaml.compose(path.read_bytes(), yaml.SafeLoader)
    except (OSError, yaml.YAMLError) as error:
        raise InputError(f"Cannot read {path}: {' '.join(str(error).split())}. Give a YAML file of settings.") from None


def read_entries(path: Path, names: Collection[str], extended_by: tuple[Path, ...] = ()) -> list[Entry]:
    """Return the entries of a settings file, after those of the files that it extends.

    Args:
        path: The YAML file.
        names: The valid setting names.
        extended_by: The resolved paths of the files that extend this one, to detect a cycle.
    """
    if path.resolve() in extended_by:
        raise InputError(f"{path} extends itself. Remove one of the files from `extends`.")
    root = read_yaml(path)
    if root is None:
        return []
    if not isinstance(root, yaml.MappingNode):
        raise InputError(f"{path} holds no settings. Write one `name: value` on each line.")
    return parse_bundle(root.value, path, names, extended_by).entries


def parse_bundle(
    pairs: Iterable[NodePair], path: Path, names: Collection[str], extended_by: tuple[Path, ...] = ()
) -> Bundle:
    """Return the settings of a YAML mapping.

    Args:
        pairs: The mapping's key and value nodes.
        path: The file that contains the mapping. Paths in `extends` are relative to its directory.
        names: The valid setting names.
        extended_by: The resolved paths of the files that extend this one, to detect a cycle.
    """
    inherited: list[Entry] = []
    own: dict[str, Entry] = {}
    for key, value in pairs:
        location, name = format_location(key, path), normalize_setting_name(key)
        if name == "extends":
            parents = value.value if isinstance(value, yaml.SequenceNode) else [value]
            for parent in parents:
                inherited += read_entries(path.parent / str(parent.value), names, (*extended_by, path.resolve()))
        elif name not in names:
            fix = format_suggestion(name, names) or " Remove it."
            raise InputError(f"{location}: {key.value!r} is not a known setting.{fix}")
        elif name in own:
            raise InputError(f"{location}: {name} is set twice. Keep one.")
        else:
            own[name] = Entry(location, name, _convert_to_flags(name, value))
    return Bundle(inherited, sort_first_task_last(own.values()))


def sort_first_task_last(entries: Iterable[Entry]) -> list[Entry]:
    """Return entries in an order in which `first_task` overrides the others.

    Args:
        entries: Entries of equal precedence.
    """
    return sorted(entries, key=lambda entry: entry.name == "first_task")


def normalize_setting_name(key: yaml.Node) -> str:
    """Return a key in lower case, with underscores for hyphens.

    Args:
        key: A mapping's key node.
    """
    return str(key.value).strip().lower().replace("-", "_")


def format_location(node: yaml.Node, path: Path) -> str:
    """Return a node's file and line number.

    Args:
        node: The node.
        path: The file that contains it.
    """
    return f"{path}, line {node.start_mark.line + 1}"


def _convert_to_flags(name: str, node: yaml.Node) -> list[str]:
    if node.tag.endswith(":null") or node.value == []:
        return []
    if isinstance(node, yaml.MappingNode):
        return [f"--{name}={json.dumps(yaml.safe_load(yaml.serialize(node)), default=str)}"]
    if isinstance(node, yaml.SequenceNode):
        return [f"--{name}", *(str(item.value) for item in node.value)]
    return [f"--{name}={node.value.strip()}"]
