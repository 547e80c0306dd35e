"""Selection of the reader for a local path or a Hub id."""

import glob
import os
import posixpath
import re
from dataclasses import replace
from pathlib import Path

import datasets
from datasets.exceptions import DatasetsError

from hf_cflat.data.archives import ARCHIVE_SUFFIX, UNSUPPORTED_ARCHIVE_SUFFIXES, extract_archive, list_archive
from hf_cflat.data.class_directories import read_class_directories
from hf_cflat.data.config import DataConfig
from hf_cflat.data.file_tree import FileTree
from hf_cflat.data.files import PathLike, format_name_sample, get_image_suffixes, get_suffix, list_directory, walk_files
from hf_cflat.data.image_index import ImageIndex
from hf_cflat.data.label_files import find_label_files, list_candidates, read_label_file
from hf_cflat.data.metadata import read_metadata
from hf_cflat.data.split_names import SPLIT_SPELLINGS
from hf_cflat.data.tables import TABLE_SUFFIXES
from hf_cflat.errors import InputError, wrap_errors

_FIX = "Give a directory or archive of images, a CSV or JSON label file, a parquet file or directory, or a Hub id."
_LOAD_ERRORS = (OSError, ValueError, DatasetsError)
_ARROW_SUFFIXES = (".parquet", ".arrow")
_HUB_ID = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*|hf://.+")
# How `datasets` finds a split in a path, such as test-00000.parquet.
_SPLIT_WORD = re.compile(rf"(^|[-._ 0-9/])({'|'.join(map('|'.join, SPLIT_SPELLINGS.values()))})($|[-._ 0-9/])")

_Splits = dict[str, datasets.Dataset]


def load_source(source: PathLike, config: DataConfig, require_domains: bool) -> _Splits:
    """Return a dataset's splits by name. Data without splits is the training split.

    Args:
        source: A local path, or a Hub id.
        config: The data settings.
        require_domains: Whether a label file without the `task_column` is an error.
    """
    name = os.fspath(source)
    path = _make_absolute(name)
    if os.path.isdir(path):  # noqa: PTH112 (unlike Path, os.path never raises)
        return _read_directory(path, config, require_domains)
    is_data_file = bool(ARCHIVE_SUFFIX.search(name)) or get_suffix(name) in (*TABLE_SUFFIXES, ".parquet")
    if not os.path.isfile(path):  # noqa: PTH113
        message = f"dataset_name={name!r} does not exist at {path}"
        if not isinstance(source, str) or is_data_file or not _HUB_ID.fullmatch(name):
            raise InputError(f"{message}. Correct the path.")
        with wrap_errors(f"{message}, and cannot be loaded from the Hub", "Correct the path or id.", *_LOAD_ERRORS):
            return datasets.load_dataset(name, config.dataset_config_name)
    if not is_data_file:
        raise InputError(f"dataset_name={name!r} is a file of an unsupported type. {_FIX}")
    if ARCHIVE_SUFFIX.search(name):
        return _read_directory(_skip_wrapper_directories(extract_archive(path)), config, require_domains)
    if get_suffix(name) == ".parquet":
        with wrap_errors(f"Cannot load dataset_name={name!r}", _FIX, *_LOAD_ERRORS):
            return {config.train_split_name: datasets.Dataset.from_parquet(glob.escape(str(path)))}
    index = ImageIndex(_list_image_directory(path.parent, config))
    return read_metadata([read_label_file(path, index, config)], index, config, require_domains)


def _make_absolute(path: str) -> Path:
    return Path(os.path.abspath(os.path.expanduser(path)))  # noqa: PTH100, PTH111 (these keep links, and never raise)


def _list_image_directory(root: Path, config: DataConfig) -> FileTree:
    """Return the files in `config.image_directory`, or else in `root`."""
    directory = _make_absolute(str(root / Path(config.image_directory or "").expanduser()))
    if not directory.is_dir():
        raise InputError(f"image_directory={config.image_directory!r} does not exist at {directory}. Correct the path.")
    return FileTree(directory, list(walk_files(directory)))


def _skip_wrapper_directories(directory: Path) -> Path:
    """Return the dataset's root in an extracted archive, which usually holds one directory with everything in it."""

    def list_data_entries(parent: Path) -> list[str]:
        suffixes = ("/", *TABLE_SUFFIXES, *_ARROW_SUFFIXES)
        return [
            name for name in list_directory(parent) if name.lower().endswith(suffixes) or ARCHIVE_SUFFIX.search(name)
        ]

    entries = list_data_entries(directory)
    if len(entries) == 1 and entries[0].endswith("/") and list_data_entries(directory / entries[0]):
        return _skip_wrapper_directories(directory / entries[0])
    return directory


def _read_directory(root: Path, config: DataConfig, require_domains: bool) -> _Splits:
    files = list(walk_files(root))
    if _is_datasets_repository(root, files):
        with wrap_errors(f"Cannot load dataset_name={str(root)!r}", _FIX, *_LOAD_ERRORS):
            return datasets.load_dataset(str(root), config.dataset_config_name)
    tree = FileTree(root, files)
    image_tree = _list_image_directory(root, config) if config.image_directory else tree
    index = ImageIndex(image_tree)
    candidates = [] if config.class_directory_depth else list_candidates(tree.other_files, tree.images)
    label_files = find_label_files(index, {file: Path(tree.get_absolute_path(file)) for file in candidates}, config)
    if config.image_directory:
        label_files = [replace(label_file, directory="") for label_file in label_files]
    if label_files:
        return read_metadata(label_files, index, config, require_domains)
    if not image_tree.images:
        archives = [file for file in files if get_suffix(file) in UNSUPPORTED_ARCHIVE_SUFFIXES]
        fix = f"Extract {format_name_sample(archives)}." if archives else _FIX
        raise InputError(f"{image_tree.root} holds no images. {fix}")
    return read_class_directories(image_tree, config)


def _is_datasets_repository(root: Path, files: list[str]) -> bool:
    """Return whether a directory is in a format that only `datasets.load_dataset` reads."""
    image_suffixes = get_image_suffixes()
    image_count = sum(get_suffix(file) in image_suffixes for file in files)
    # A few figures may lie beside the tables.
    tables = [file for file in files if get_suffix(file) in _ARROW_SUFFIXES]
    if len(tables) >= max(image_count, 1) or any(map(_SPLIT_WORD.search, tables)):
        return True
    if any(posixpath.basename(file) in ("metadata.jsonl", "metadata.parquet") for file in files):
        return True
    for card in (root / "README.md", root / ".huggingface.yaml"):
        if card.is_file() and re.search(rb"^configs:", card.read_bytes(), re.MULTILINE):
            return True
    shards = [file for file in files if get_suffix(file) == ".tar"]
    return len(shards) >= max(image_count, 1) and _is_webdataset(root / shards[0], image_suffixes)


def _is_webdataset(shard: Path, image_suffixes: set[str]) -> bool:
    """A WebDataset shard stores each image's label in a file of the same stem."""
    members = list_archive(shard)
    label_stems = {member.rpartition(".")[0] for member in members if get_suffix(member) in (".cls", ".json", ".txt")}
    images = [member for member in members if get_suffix(member) in image_suffixes]
    return bool(images) and all(image.rpartition(".")[0] in label_stems for image in images)
