"""Reading datasets whose classes and splits are directories.

Splits may be nested (`data/seg_train/seg_train/`) or inside each class (`robin/train/`). Beside other classes, `train/`
or `valid/` with images directly in it is a class, and such a `test/` is an unlabeled split.
"""

import logging
import posixpath
from collections import defaultdict
from dataclasses import dataclass
from functools import cached_property
from typing import NoReturn

import datasets

from hf_cflat.data.archives import UNSUPPORTED_ARCHIVE_SUFFIXES
from hf_cflat.data.columns import UnlabeledSplitError
from hf_cflat.data.config import DataConfig
from hf_cflat.data.file_tree import FileTree
from hf_cflat.data.files import format_name_sample, get_image_suffixes, get_suffix, is_ignored_name, log_skipped
from hf_cflat.data.split_names import (
    TRAIN,
    UNLABELED,
    detect_splits,
    get_standard_split,
    has_split_word,
    is_generic_name,
)
from hf_cflat.errors import InputError

logger = logging.getLogger("hf_cflat")

# Split names that are also ordinary class names: CIFAR-100 has `train`, and inspection datasets have `valid`.
_PLAUSIBLE_CLASS_NAMES = {"train", "training", "valid", "dev", "evaluation"}
# The only subdirectory of an unlabeled split, which loaders that require class directories make necessary.
_PLACEHOLDER_NAMES = {"unknown", "all_classes"}

_Labels = dict[str, str | None]
"""The class of each image, or None if it is unlabeled."""


@dataclass(frozen=True, eq=False)
class _Directory:
    """A directory, given by its relative path with a final `/` ("" for the root), and all images below it."""

    path: str
    name: str
    images: list[str]

    @property
    def depth(self) -> int:
        return self.path.count("/")

    @cached_property
    def direct_images(self) -> list[str]:
        return [image for image in self.images if image.count("/") == self.depth]

    @cached_property
    def children(self) -> dict[str, "_Directory"]:
        images_by_name = defaultdict(list)
        for image in self.images:
            name, separator, _ = image[len(self.path) :].partition("/")
            if separator:
                images_by_name[name].append(image)
        return {name: _Directory(f"{self.path}{name}/", name, images) for name, images in images_by_name.items()}

    @property
    def only_child(self) -> "_Directory | None":
        return next(iter(self.children.values())) if len(self.children) == 1 else None

    @property
    def is_nested(self) -> bool:
        """Whether most images are in subdirectories."""
        return 2 * len(self.direct_images) < len(self.images)


def read_class_directories(tree: FileTree, config: DataConfig) -> dict[str, datasets.Dataset]:
    """Return the splits of a directory of class directories, or of a directory of such splits.

    Args:
        tree: The dataset's files.
        config: The split names, and `class_directory_depth` if the layout is not to be detected.

    Raises:
        InputError: The layout is ambiguous, or a training image is in no class directory.
    """
    labels_by_split = _LayoutReader(tree, config).read_labels()
    used_images = {image for labels in labels_by_split.values() for image in labels}
    unused_images = [image for image in tree.images if image not in used_images]
    log_skipped(tree.root, "images outside the split and class directories", unused_images)
    splits = {}
    for name, labels in labels_by_split.items():
        class_names = sorted({label for label in labels.values() if label is not None})
        splits[name] = tree.build_dataset("image", list(labels), {"label": (list(labels.values()), class_names)})
    return splits


class _LayoutReader:
    """Decides which directories are splits, which are classes and which only wrap others."""

    def __init__(self, tree: FileTree, config: DataConfig) -> None:
        self.tree = tree
        self.config = config
        self.labels_by_split: dict[str, _Labels] = defaultdict(dict)

    def read_labels(self) -> dict[str, _Labels]:
        root = _Directory("", self.tree.root.name, self.tree.images)
        if self.config.class_directory_depth:
            self._read_at_depth(root, self.config.class_directory_depth)
        else:
            splits = self._find_splits(root, is_top_level=True)
            for directory, split in splits.items():
                self._read_split(directory, split, is_only_split=len(splits) == 1)
            if not splits:
                self._read_without_splits(self._unwrap(root))
        if not self.labels_by_split:
            raise InputError(
                f"{self.tree.root} has no images in class directories at class_directory_depth="
                f"{self.config.class_directory_depth}. Set the level whose directory names are the classes."
            )
        return self.labels_by_split

    def _detect_splits(self, directory: _Directory) -> dict[_Directory, str]:
        """Return the split that each subdirectory's name denotes."""
        splits = detect_splits(directory.children)
        splits |= {name: name for name in directory.children if self.config.is_split_name(name)}
        return {child: splits[name] for name, child in directory.children.items() if name in splits}

    def _is_train_split(self, split: str) -> bool:
        return get_standard_split(split) == get_standard_split(self.config.train_split_name)

    def _find_splits(self, directory: _Directory, is_top_level: bool) -> dict[_Directory, str]:
        """Return the split directories that hold class directories, and their siblings, at any depth."""
        splits = self._detect_splits(directory)
        nested = [child for child in splits if child.is_nested]
        nested_train = [child for child in nested if self._is_train_split(splits[child])]
        if nested_train and len(set(map(get_standard_split, splits.values()))) > 1:
            return splits
        if nested and is_top_level:
            other_names = [name for name, child in directory.children.items() if child not in splits]
            cannot_be_class = any(get_standard_split(child.name) != TRAIN for child in nested_train)
            share_a_class = len(nested) > 1 and set.intersection(*(set(child.children) for child in nested))
            if not other_names or cannot_be_class or share_a_class:
                return splits
            for child in nested:
                tests_sibling_classes = self._is_unlabeled(child) or child.children.keys() & other_names
                if child in nested_train or not tests_sibling_classes:
                    self._raise_ambiguous(child, "a split", f"a class beside {format_name_sample(other_names)}")
            return {}
        found: dict[_Directory, str] = {}
        for child in directory.children.values():
            found |= self._find_splits(child, is_top_level and child is directory.only_child)
        return found

    def _unwrap(self, directory: _Directory) -> _Directory:
        """Descend through single subdirectories that cannot be classes, as in `seg_train/seg_train/`."""
        child = directory.only_child
        if child is None or directory.direct_images:
            return directory
        is_container = child.name == directory.name or child.path[:-1] in self.tree.archive_directories
        is_same_split = bool(detect_splits([directory.name])) and bool(detect_splits([child.name]))
        if is_generic_name(child.name) or is_same_split or (is_container and not child.direct_images):
            return self._unwrap(child)
        return directory

    def _is_unlabeled(self, directory: _Directory) -> bool:
        return all(name.lower() in _PLACEHOLDER_NAMES for name in self._unwrap(directory).children)

    def _read_split(self, directory: _Directory, split: str, is_only_split: bool = False) -> None:
        if split == UNLABELED:
            return
        directory = self._unwrap(directory)
        if self._is_unlabeled(directory) and not self._is_train_split(split):
            self.labels_by_split[split] |= dict.fromkeys(directory.images)
            return
        classes = list(directory.children.values())
        # One class with subdirectories is unambiguous if the user has put it in a split of its own.
        if not (is_only_split and directory.only_child):
            self._validate_classes(directory, classes)
        self._add_classes(directory, classes, split)

    def _read_without_splits(self, directory: _Directory) -> None:
        """Read class directories that have no training directory above them."""
        splits = self._detect_splits(directory)
        classes = [child for child in directory.children.values() if child not in splits]
        if classes and len(splits) == 1:
            (child,) = splits
            if child.name.lower() in _PLAUSIBLE_CLASS_NAMES and not child.is_nested:
                classes, splits = list(directory.children.values()), {}
        for child, split in splits.items():
            if len(classes) < 2 or self._is_train_split(split):
                raise InputError(
                    f"In {self.tree.root / directory.path}, {format_name_sample([each.name for each in splits])} could "
                    f"be classes, or splits without labels. If they are classes, set class_directory_depth="
                    f"{child.depth}. Otherwise add a label file, or a directory for each class."
                )
            if not child.children:
                logger.warning(
                    f"Skipped {self.tree.root / child.path}, as a split without labels. "
                    f"Set class_directory_depth={child.depth} if it is a class."
                )
            self._read_split(child, split)

        splits_by_class = [self._detect_splits(child) for child in classes]
        is_split_per_class = all(
            len(class_splits) == len(child.children) and not child.direct_images
            for child, class_splits in zip(classes, splits_by_class, strict=True)
        )
        if classes and is_split_per_class and not directory.direct_images:
            for child, class_splits in zip(classes, splits_by_class, strict=True):
                for split_directory, split in class_splits.items():
                    self.labels_by_split[split] |= dict.fromkeys(split_directory.images, child.name)
            self._log_skipped_entries(directory)
            return
        self._validate_classes(directory, classes)
        self._add_classes(directory, classes, self.config.train_split_name)

    def _read_at_depth(self, directory: _Directory, depth: int, split: str | None = None) -> None:
        if directory.depth == depth - 1:
            if directory.children:
                self._add_classes(directory, list(directory.children.values()), split or self.config.train_split_name)
            return
        splits = self._detect_splits(directory)
        for child in directory.children.values():
            if splits.get(child) != UNLABELED and (child in splits or not splits):
                self._read_at_depth(child, depth, splits.get(child, split))

    def _validate_classes(self, parent: _Directory, classes: list[_Directory]) -> None:
        """Raise if the subdirectories of `classes` could be the classes instead."""
        nested = [child for child in classes if child.children and not child.direct_images]
        for child in nested:
            has_container_name = is_generic_name(child.name) or (has_split_word(child.name) and not child.only_child)
            if len(classes) == 1 or has_container_name or len(child.children.keys() & parent.children) > 1:
                self._raise_ambiguous(child, "a directory of classes", "one class with subdirectories")
        if not nested or len(nested) < len(classes):
            return
        if len(set.intersection(*(set(child.children) for child in nested))) > 1:
            self._raise_ambiguous(nested[0], "a directory of classes", "one class with subdirectories")
        logger.warning(
            f"The classes in {self.tree.root / parent.path} are {format_name_sample([each.name for each in nested])}. "
            f"Set class_directory_depth={parent.depth + 2} to use their subdirectories instead."
        )

    def _raise_ambiguous(self, directory: _Directory, container_role: str, class_role: str) -> NoReturn:
        raise InputError(
            f"{self.tree.root / directory.path} could be {container_role}, or {class_role}. Set "
            f"class_directory_depth={directory.depth + 1} if the classes are {format_name_sample(directory.children)}, "
            f"or class_directory_depth={directory.depth} if {directory.name!r} is a class."
        )

    def _add_classes(self, parent: _Directory, classes: list[_Directory], split: str) -> None:
        if parent.direct_images:
            names = [posixpath.basename(image) for image in parent.direct_images]
            raise (InputError if classes else UnlabeledSplitError)(
                f"{self.tree.root / parent.path} has images in no class directory: {format_name_sample(names)}. "
                "Move each into the directory of its class, list them in a metadata.csv, or remove them."
            )
        self._log_skipped_entries(parent)
        for child in classes:
            self.labels_by_split[split] |= dict.fromkeys(child.images, child.name)

    def _log_skipped_entries(self, parent: _Directory) -> None:
        """Report everything in a directory of classes that could be a class or one of its images."""
        path = self.tree.root / parent.path
        files = [file.removeprefix(parent.path) for file in self.tree.other_files if file.startswith(parent.path)]
        for file in files:
            if get_suffix(file) in UNSUPPORTED_ARCHIVE_SUFFIXES and file.rpartition(".")[0] not in parent.children:
                raise InputError(f"Cannot read the archive {path / file}. Extract it, or remove it.")
        log_skipped(path, "files that are not images", [file for file in files if "/" in file])
        if not path.is_dir():
            return
        unused = sorted(entry for entry in path.iterdir() if entry.name not in parent.children and entry.is_dir())
        log_skipped(
            path, "directories without images", [each.name for each in unused if not is_ignored_name(each.name)]
        )
        suffixes = get_image_suffixes()
        hidden = [each for each in unused if each.name.startswith(".")]
        hidden = [each for each in hidden if any(file.suffix.lower() in suffixes for file in each.glob("*"))]
        log_skipped(path, "hidden directories", [each.name for each in hidden])
