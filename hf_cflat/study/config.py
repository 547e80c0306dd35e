"""A study's YAML file."""

from collections.abc import Collection, Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import yaml

from hf_cflat.errors import InputError
from hf_cflat.settings.entries import (
    Bundle,
    NodePair,
    format_location,
    normalize_setting_name,
    parse_bundle,
    read_yaml,
)
from hf_cflat.study.comparison import COMPARED_METRICS
from hf_cflat.study.results import Labels, list_label_combinations
from hf_cflat.validation import SEED, format_suggestion

_STUDY_KEYS = ("settings", "seeds", "grid", "baseline", "joint", "published", "keep_models")
_JOINT_KEYS = ("settings", "grid")
_PUBLISHED_KEYS = ("source", "dataset", "figures")

Grid = dict[str, dict[str, Bundle]]
"""The settings of each label of each axis."""


@dataclass(frozen=True)
class JointConfig:
    """The joint-training baseline of a study.

    Args:
        settings: Its own settings, which override the study's.
        grid: The candidates that are compared on validation data.
    """

    settings: Bundle
    grid: Grid


class DatasetSize(NamedTuple):
    """The size of a complete dataset.

    Args:
        classes: The number of classes.
        train_images: The number of training images.
        test_images: The number of test images.
    """

    classes: int
    train_images: int
    test_images: int


@dataclass(frozen=True)
class PublishedConfig:
    """The published results of a study's recipes.

    Args:
        source: Where they were published.
        dataset_size: The size by which a local copy of their dataset is recognized, or None.
        figures: The labels of a cell, and its published metrics by name.
    """

    source: str
    dataset_size: DatasetSize | None
    figures: list[tuple[Labels, dict[str, float]]]


@dataclass(frozen=True)
class StudyConfig:
    """The content of a study's file.

    Args:
        path: The file.
        settings: The settings that all cells share.
        seeds: The seeds with which every cell is trained.
        grid: The axes, whose combinations of labels are the cells.
        baseline: The labels of the cell with which the others are paired.
        joint: The joint-training baseline, or None.
        published: The published results, or None.
        keep_models: Whether a finished run keeps its task directories.
    """

    path: Path
    settings: Bundle
    seeds: list[int]
    grid: Grid
    baseline: Labels
    joint: JointConfig | None
    published: PublishedConfig | None
    keep_models: bool


def read_study_config(path: Path, setting_names: Collection[str]) -> StudyConfig:
    """Read a study's file, and validate its structure. `plan_study` validates the values of the settings.

    Args:
        path: The YAML file.
        setting_names: The valid setting names.
    """
    return _StudyParser(path, setting_names).parse_study(read_yaml(path))


@dataclass(frozen=True)
class _StudyParser:
    path: Path
    setting_names: Collection[str]

    def parse_study(self, root: yaml.Node | None) -> StudyConfig:
        nodes = self._parse_section(root, "a study", _STUDY_KEYS)
        settings = self._parse_bundle(nodes.get("settings"))
        seeds = self._parse_seeds(nodes.get("seeds"))
        grid = self._parse_grid(nodes.get("grid"), example="{rule: [none, turbo]}")
        return StudyConfig(
            path=self.path,
            settings=settings,
            seeds=seeds,
            grid=grid,
            baseline=self._parse_baseline(nodes.get("baseline"), grid),
            joint=self._parse_joint(nodes["joint"]) if "joint" in nodes else None,
            published=self._parse_published(nodes["published"], grid) if "published" in nodes else None,
            keep_models=self._parse_bool(nodes["keep_models"]) if "keep_models" in nodes else False,
        )

    def _parse_joint(self, node: yaml.Node) -> JointConfig:
        nodes = self._parse_section(node, "joint", _JOINT_KEYS)
        grid = self._parse_grid(nodes.get("grid"), example="{learning_rate: [3e-5, 1e-4, 3e-4]}", owner="joint ")
        return JointConfig(self._parse_bundle(nodes.get("settings")), grid)

    def _parse_published(self, node: yaml.Node, grid: Grid) -> PublishedConfig:
        nodes = self._parse_section(node, "published", _PUBLISHED_KEYS)
        if (
            "source" not in nodes
            or not isinstance(nodes.get("figures"), yaml.SequenceNode)
            or not nodes["figures"].value
        ):
            raise self._create_error(node, "Give published a source, and a list of figures.")
        remaining_cells = list_label_combinations({axis: list(bundles) for axis, bundles in grid.items()})
        figures = []
        for item in nodes["figures"].value:
            entries = self._parse_section(item, "a figure", ("cell", *COMPARED_METRICS))
            labels = self._parse_labels(entries.pop("cell", item), "Write a figure's cell as {axis: label}.")
            if labels not in remaining_cells or not entries:
                fix = "Give each figure a cell of its own, with a label of every axis, and avg or last."
                raise self._create_error(item, fix)
            remaining_cells.remove(labels)
            figures.append((labels, {name: self._parse_percent(value) for name, value in entries.items()}))
        dataset_size = self._parse_dataset_size(nodes["dataset"]) if "dataset" in nodes else None
        return PublishedConfig(self._parse_name(nodes["source"]), dataset_size, figures)

    def _parse_dataset_size(self, node: yaml.Node) -> DatasetSize:
        nodes = self._parse_section(node, "dataset", DatasetSize._fields)
        if len(nodes) < len(DatasetSize._fields) or not all(str(count.value).isdecimal() for count in nodes.values()):
            raise self._create_error(node, f"Give dataset an integer for each of {', '.join(DatasetSize._fields)}.")
        return DatasetSize(**{name: int(count.value) for name, count in nodes.items()})

    def _parse_percent(self, node: yaml.Node) -> float:
        with suppress(ValueError, TypeError):
            if 0 <= float(node.value) <= 100:
                return float(node.value)
        raise self._create_error(node, "Give an accuracy in percent, from 0 to 100.")

    def _parse_section(self, node: yaml.Node | None, section: str, keys: tuple[str, ...]) -> dict[str, yaml.Node]:
        pairs = self._parse_mapping(node, f"Write {section} as a mapping of {', '.join(keys)}.")
        for name, (key, _) in pairs.items():
            if name not in keys:
                fix = format_suggestion(name, keys) or f" Use {', '.join(keys)}. Settings of train go under settings."
                raise self._create_error(key, f"{name!r} is not a key of {section}.{fix}")
        return {name: value for name, (_, value) in pairs.items()}

    def _parse_bundle(self, node: yaml.Node | None) -> Bundle:
        if node is None or node.tag.endswith(":null"):
            return Bundle([], [])
        if not isinstance(node, yaml.MappingNode):
            raise self._create_error(node, "Write settings as {name: value, ...}.")
        return parse_bundle(node.value, self.path, self.setting_names)

    def _parse_seeds(self, node: yaml.Node | None) -> list[int]:
        if not isinstance(node, yaml.SequenceNode) or not node.value:
            raise self._create_error(node, "Give seeds as a list, such as `seeds: [0, 1, 2]`.")
        seeds: list[int] = []
        for item in node.value:
            if not str(item.value).isdecimal() or not SEED.predicate(int(item.value)):
                raise self._create_error(item, f"Each seed must be {SEED.description}.")
            if int(item.value) in seeds:
                raise self._create_error(item, f"The seed {int(item.value)} is given twice. Keep one.")
            seeds.append(int(item.value))
        return seeds

    def _parse_grid(self, node: yaml.Node | None, example: str, owner: str = "") -> Grid:
        axes = self._parse_mapping(node, f"Give {owner}a grid of one axis or more, such as `grid: {example}`.")
        return {name: self._parse_axis(key, value) for name, (key, value) in axes.items()}

    def _parse_axis(self, key: yaml.Node, node: yaml.Node) -> dict[str, Bundle]:
        if isinstance(node, yaml.SequenceNode) and node.value:
            values = self._index_by_name((value, value) for value in node.value)
            return {
                label: parse_bundle([(key, value)], self.path, self.setting_names)
                for label, (_, value) in values.items()
            }
        fix = f"Give the axis {key.value} one value or more, as [value, ...] or as {{label: {{settings}}, ...}}."
        bundles = {label: self._parse_bundle(value) for label, (_, value) in self._parse_mapping(node, fix).items()}
        name = normalize_setting_name(key)
        for label, bundle in bundles.items():
            if name in self.setting_names and all(entry.name != name for entry in bundle.entries):
                raise self._create_error(key, f"A label sets nothing. Set {name} under {label!r}, or rename the axis.")
        return bundles

    def _parse_baseline(self, node: yaml.Node | None, grid: Grid) -> Labels:
        if node is None:
            last_axis = list(grid)[-1]
            return {last_axis: next(iter(grid[last_axis]))}
        return self._parse_labels(node, "Write the baseline as {axis: label}, such as {rule: none}.")

    def _parse_labels(self, node: yaml.Node, fix: str) -> Labels:
        return {axis: self._parse_name(label) for axis, (_, label) in self._parse_mapping(node, fix).items()}

    def _parse_bool(self, node: yaml.Node) -> bool:
        if not node.tag.endswith(":bool"):
            raise self._create_error(node, "Give true or false.")
        return yaml.safe_load(node.value)

    def _parse_mapping(self, node: yaml.Node | None, fix: str) -> dict[str, NodePair]:
        if not isinstance(node, yaml.MappingNode) or not node.value:
            raise self._create_error(node, fix)
        return self._index_by_name(node.value)

    def _index_by_name(self, pairs: Iterable[NodePair]) -> dict[str, NodePair]:
        pairs_by_name: dict[str, NodePair] = {}
        for key, value in pairs:
            name = self._parse_name(key)
            if name in pairs_by_name:
                raise self._create_error(key, f"{name!r} is given twice. Keep one.")
            pairs_by_name[name] = key, value
        return pairs_by_name

    def _parse_name(self, node: yaml.Node) -> str:
        """Return the literal text, so that `1e-3`, `0.10` and `off` are labels like any other."""
        text = node.value
        if not isinstance(text, str) or not text.strip() or not text.isprintable():
            fix = "To compare lists or mappings, write the axis as {label: {name: value}, ...}."
            raise self._create_error(node, f"A name or a label must be one line of text. {fix}")
        return text.strip()

    def _create_error(self, node: yaml.Node | None, message: str) -> InputError:
        return InputError(f"{self.path if node is None else format_location(node, self.path)}: {message}")
