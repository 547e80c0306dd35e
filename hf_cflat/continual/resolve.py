"""The one function that fills a config's unset settings at the start of a run."""

import os
from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

from hf_cflat.continual import hardware
from hf_cflat.continual.config import ContinualConfig

DEFAULT_MEMORY_METHOD = "icarl"


def resolve_config(config: ContinualConfig, saved_settings: Mapping[str, Any] | None = None) -> ContinualConfig:
    """Return a copy of a config with its unset settings filled. Given settings never change.

    Learning rates and the number of steps stay unset, since they are estimated for each task.

    Args:
        config: The caller's config.
        saved_settings: The values that an interrupted run has used, which take precedence over today's defaults.
    """
    given = config.get_given_settings()
    candidates = _choose_defaults(config) | dict(saved_settings or {})
    choices = {name: value for name, value in candidates.items() if name not in given}
    resolved = type(config)(**given, **choices)
    # With the defaults, so that a saved task does not depend on those of a later release.
    resolved.method_options = asdict(resolved.options())
    resolved.mark_unset({*choices, "method_options"} - given.keys())
    return resolved


def describe_choices(config: ContinualConfig, resolved: ContinualConfig) -> str:
    """Return the values that `resolve_config` chose, as `name=value, ...` for the log.

    Args:
        config: Its argument.
        resolved: Its result.
    """
    before = config.to_dict()
    return ", ".join(f"{name}={value!r}" for name, value in resolved.to_dict().items() if value != before[name])


def _choose_defaults(config: ContinualConfig) -> dict[str, Any]:
    # `accelerate launch` sets "no" whether or not the user chose it.
    has_other_precision = config.fp16 or os.environ.get("ACCELERATE_MIXED_PRECISION", "no") != "no"
    defaults: dict[str, Any] = {
        "bf16": not has_other_precision and hardware.is_bf16_faster(config.use_cpu),
        "dataloader_num_workers": hardware.get_default_worker_count(config.use_cpu),
    }
    if config.optim == "sgd":
        defaults["optim_args"] = "momentum=0.9"
    if config.memory_size or config.memory_per_class:  # The default method has no memory to apply them to.
        defaults["method"] = DEFAULT_MEMORY_METHOD
    return defaults
