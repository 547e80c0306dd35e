"""Removing the config entries that would make transformers or timm download code or open other files."""

import re
from typing import Any

from transformers import CONFIG_MAPPING, MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING, PreTrainedConfig

from hf_cflat.errors import InputError

_UNSAFE_KEY = re.compile(
    r"^_|implementation|auto_map|custom_pipelines|quantization|_weights$|_files?$|kernels|^backbone"
)
_UNSAFE_TIMM_ARGUMENT = re.compile(r"pretrained|checkpoint|(?<!^drop_)path|_dir|file")


def sanitize_config(entries: dict[str, Any]) -> PreTrainedConfig:
    """Build a network's config from an untrusted config.json.

    Args:
        entries: The parsed file, or its `backbone_config`.

    Raises:
        InputError: If the model is not an image classifier, or a timm entry refers to another file or repository.
    """
    config_class = CONFIG_MAPPING[entries["model_type"]]
    if config_class not in MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING:
        raise InputError(f"config.json describes a {entries['model_type']} model, not a saved task. Restore the file.")
    # timm accepts `hf-hub:` and `local-dir:` as an architecture, and weight files among its arguments.
    unsafe_names = [name for name in entries.get("model_args") or {} if _UNSAFE_TIMM_ARGUMENT.search(name)]
    if not re.fullmatch(r"[\w.]*", entries.get("architecture") or ""):
        unsafe_names.append("architecture")
    if unsafe_names:
        raise InputError(f"The {unsafe_names[0]} in config.json points outside the task directory. Restore the file.")
    return config_class.from_dict(_remove_unsafe_keys(entries))


def _remove_unsafe_keys(entries: dict[str, Any]) -> dict[str, Any]:
    return {
        name: _remove_unsafe_keys(value) if isinstance(value, dict) and name != "label2id" else value
        for name, value in entries.items()
        if not _UNSAFE_KEY.search(name)
    }
