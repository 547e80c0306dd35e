"""Deciding whether a cell runs its recipe unchanged, so that its results can be compared with published ones.

A local model counts as the recipe's if its config states the same timm architecture and tag, and a local dataset if it
has the published size. Neither the weights nor the images are compared.
"""

import json
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import fields
from pathlib import Path
from typing import Any

from transformers.utils import CONFIG_NAME

from hf_cflat.continual.config import ContinualConfig
from hf_cflat.continual.run_identity import BATCH_SETTINGS, build_manifest, get_global_batch_size
from hf_cflat.data import DataConfig, read_train_and_test
from hf_cflat.errors import InputError
from hf_cflat.formats.results import LEARNER_NAME
from hf_cflat.settings.reader import Settings
from hf_cflat.study.cell import Cell
from hf_cflat.study.config import DatasetSize

# These change only the rounding of a result.
_NUMERIC_SETTINGS = {
    *("bf16", "fp16", "tf32", "full_determinism"),
    *("torch_compile", "torch_compile_backend", "torch_compile_mode"),
}
_DATA_SETTINGS = {setting.name for setting in fields(DataConfig)}


def find_deviations(cell: Cell, recipe: Settings, seeds: Sequence[int], dataset_size: DatasetSize | None) -> list[str]:
    """Return the names of the settings in which a cell differs from its recipe, and which can change its result.

    Args:
        cell: The cell.
        recipe: The settings of the files that the cell extends, with those of its axes on top.
        seeds: The study's seeds.
        dataset_size: The size by which a copy of the recipe's dataset is recognized, if the study gives one.
    """
    if not (recipe.get("model_name_or_path") and recipe.get("dataset_name")):
        raise InputError("published needs a recipe that sets the model and the dataset. Name one under `extends`.")
    expected = ContinualConfig(**recipe | {"use_cpu": cell.settings.get("use_cpu", False)})
    actual = ContinualConfig(**cell.settings)
    expected_values, actual_values = expected.to_dict(), actual.to_dict()
    compared_names = (expected.get_result_affecting_settings().keys() | _DATA_SETTINGS) - _NUMERIC_SETTINGS
    names = {name for name in compared_names if actual_values[name] != expected_values[name]}

    if "class_order_seed" not in cell.settings and set(seeds) != {expected.class_order_seed}:
        names.add("class_order_seed")  # Each of the study's seeds sets it.
    if len({get_global_batch_size(build_manifest(args, None)) for args in (actual, expected)}) == 1:
        names -= set(BATCH_SETTINGS)
    if _read_timm_id(Path(actual.model_name_or_path)) == expected.model_name_or_path:
        names.discard("model_name_or_path")
    if names & _DATA_SETTINGS and dataset_size and _measure_dataset(actual) == dataset_size:
        names -= _DATA_SETTINGS
    return sorted(names)


def _read_timm_id(directory: Path) -> str | None:
    """Return the Hub id that the config of a local timm checkpoint states. Other checkpoints state none."""
    with suppress(OSError, ValueError, LookupError, TypeError, AttributeError):
        config: dict[str, Any] = json.loads((directory / CONFIG_NAME).read_bytes())
        if not (config.get("model_args") or (directory / LEARNER_NAME).exists()):  # Another shape, or trained further.
            return f"timm/{config['architecture']}.{config['pretrained_cfg']['tag']}"
    return None


def _measure_dataset(args: ContinualConfig) -> DatasetSize:
    train, test = read_train_and_test(None, args, args.class_order_seed)
    return DatasetSize(len(train.class_names), len(train.images), len(test.images))
