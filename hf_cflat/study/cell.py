"""One combination of a study's settings, and the digest that identifies its runs.

A local model or dataset counts by its files, and one on the Hub by its id alone.
"""

import hashlib
import json
import re
from contextlib import suppress
from dataclasses import dataclass, fields
from functools import cache
from pathlib import Path
from typing import Any, Self

import hf_cflat
from hf_cflat.continual.checks import check_integrations
from hf_cflat.continual.config import ContinualConfig
from hf_cflat.continual.resolve import resolve_config
from hf_cflat.data import DataConfig
from hf_cflat.data.files import get_suffix, walk_files
from hf_cflat.data.sources import load_source
from hf_cflat.data.tables import TABLE_SUFFIXES
from hf_cflat.errors import InputError, wrap_errors
from hf_cflat.settings.reader import Settings
from hf_cflat.study.results import CellId, EvaluationSplit, get_release_series

_SOURCE_SETTINGS = ("model_name_or_path", "dataset_name")


@dataclass(frozen=True)
class Cell:
    """The settings that a study trains once for each seed.

    Args:
        id: The cell's position in the study.
        settings: The settings that the user gave, without defaults.
        digest: A hash of the given settings that affect the result, and of local model and dataset files.
        scored_on: The data on which the runs are evaluated.
    """

    id: CellId
    settings: Settings
    digest: str
    scored_on: EvaluationSplit

    @classmethod
    def build(cls, cell_id: CellId, settings: Settings) -> Self:
        """Return a cell, or raise the `InputError` that `train` would raise before it loads the model and the data.

        Args:
            cell_id: The cell's position in the study.
            settings: The settings that the user gave.
        """
        for name in _SOURCE_SETTINGS:
            if not settings.get(name):
                raise InputError(f"{name} is not set. Give it under settings, or as --{name}.")
        args = ContinualConfig(**settings)
        check_integrations(resolve_config(args))
        if args.push_to_hub:
            raise InputError("push_to_hub would send every run to one repo. Set keep_models, and push a run later.")
        if args.world_size > 1:
            raise InputError("A study runs on one device. Start it without a launcher, once for each device.")
        scored_on: EvaluationSplit = "validation" if args.scores_on_validation() else "test"
        return cls(cell_id, settings, _compute_digest(settings, args), scored_on)

    def create_config(self, seed: int, output_dir: Path) -> ContinualConfig:
        """Return the config of one run.

        Args:
            seed: The run's seed. It also seeds the class order, unless the user has set `class_order_seed`.
            output_dir: The run's directory.
        """
        # All seeds hold out the same test images. Otherwise a tuning seed would train on another seed's test images.
        holdout_seed = self.settings.get("class_order_seed", ContinualConfig.class_order_seed)
        settings: Settings = {"class_order_seed": seed, "holdout_seed": holdout_seed, **self.settings, "seed": seed}
        return ContinualConfig(**settings, output_dir=str(output_dir))

    def get_directory_name(self, seed: int) -> str:
        """Return a readable, unique name. It changes with the settings and the defaults, so no stale run is resumed.

        Args:
            seed: The run's seed.
        """
        words = list(self.id.labels.values())
        if self.id.joint is not None:
            words = ["joint-tuning" if self.id.tuning else "joint", *words, *self.id.joint.values()]
        prefix = re.sub(r"[^a-zA-Z0-9._]+", "-", " ".join(words))[:80].strip("-.") or "cell"
        suffix = _hash_json([self.id.key, self.digest, get_release_series(hf_cflat.__version__)])
        return f"{prefix}-seed-{seed}-{suffix}"


def _compute_digest(settings: Settings, args: ContinualConfig) -> str:
    """Hash the given settings only: resolved settings vary with the machine."""
    result_affecting = {*args.get_result_affecting_settings(), "dataset_config_name", "class_directory_depth"}
    given = {name: _parse_json_object(value) for name, value in settings.items() if name in result_affecting}
    if args.image_directory:
        given["image_directory"] = _identify_image_directory(str(args.dataset_name), args.image_directory)
    elif get_suffix(str(args.dataset_name)) in TABLE_SUFFIXES and Path(str(args.dataset_name)).is_file():
        data_settings = {setting.name: getattr(args, setting.name) for setting in fields(DataConfig)}
        given["images"] = _identify_listed_images(**data_settings)
    return _hash_json(given | {name: _identify_source(getattr(args, name)) for name in _SOURCE_SETTINGS})


def _parse_json_object(value: object) -> object:
    """Parse a mapping that is JSON text, so that its spacing and key order do not affect the digest."""
    with suppress(ValueError):
        if isinstance(value, str) and value.startswith("{"):
            return json.loads(value)
    return value


def _identify_image_directory(dataset_name: str, image_directory: str) -> str:
    """Hash the images of a label file. A relative `image_directory` that is inside an archive is only named."""
    dataset_path = Path(dataset_name)
    path = (dataset_path.parent if dataset_path.is_file() else dataset_path) / Path(image_directory).expanduser()
    return _identify_source(str(path)) if path.exists() else image_directory


@cache
def _identify_listed_images(**data_settings: Any) -> str:
    """Hash the images that a label file lists. Its directory may also hold the study's own plots."""
    config = DataConfig(**data_settings)
    splits = load_source(str(config.dataset_name), config, require_domains=False).values()
    paths = [entry["path"] for split in splits for entry in split[config.image_column_name or "image"]]
    with wrap_errors(f"Cannot read an image of {config.dataset_name}", "Restore it, or remove its row.", OSError):
        return _hash_json([_hash_file(Path(path)) for path in paths])


@cache
def _identify_source(name: str) -> str:
    """Return a Hub id unchanged, or a hash of local files, so that a study can move to another machine."""
    path = Path(name)
    with wrap_errors(f"Cannot read {name}", "Give a readable file or directory, or a Hub id.", OSError):
        if not path.exists():
            return name
        if path.is_file():
            return _hash_file(path)
        return _hash_json({file: _hash_file(path / file) for file in walk_files(path)})


def _hash_file(path: Path) -> str:
    with path.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()


def _hash_json(content: object) -> str:
    return hashlib.sha256(json.dumps(content, sort_keys=True, default=str).encode()).hexdigest()[:10]
