"""Every conversion of what an earlier format version stored.

Version 2 added keys and files to version 1. Version 3 stores which settings the user gave, adds checksums, moves
exemplars out of the task directory, and uses transformers' checkpoint names for all weights. Version 4 adds
optional keys to a task's record, such as an edit of the classes, and optional tensors to the default method's state.
Version 5 adds the optional top-5 accuracy to a task's scores, which its digest covers, and two settings to run.json.
Version 6 adds `drift_errors` to the default method's statistics.
Version 7 adds the optional `merged_domains` and `test_digests` to a task's record.
"""

import re
from collections.abc import Callable, Collection, Mapping, Sequence
from itertools import accumulate, pairwise
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from hf_cflat.errors import InputError
from hf_cflat.serialization import RULE_STATE_NAME, read_format_version

if TYPE_CHECKING:
    from torch import Tensor

JsonObject = dict[str, Any]

_IMPLICIT_RUN_SETTINGS = {
    "max_passes": 4.0,
    "plain_steps": 0,
    "min_steps": 0,
    "lean": 0.0,
    "holdout_strategy": "index",
    "exact_class_names": True,
}
"""How a run of version 1 or 2 behaved if its run.json lacks a setting."""
_SETTINGS_OF_VERSION_5 = {"first_task_classes": None, "class_order": None, "coupled_weight_decay": False}
"""How every earlier run behaved."""
_RETIRED_DEFAULTS = (
    {"lean": 2.5},
    {"min_steps": 50},
    {"augmentation": "resized_crop", "min_crop_area": 0.6},
    {"augmentation": "resized_crop", "min_crop_area": 0.6, "horizontal_flip": True},
)
"""Groups of values that versions 1 and 2 stored without the user's choice, and that can harm a model."""


def migrate_run_manifest(content: JsonObject, version: int) -> JsonObject:
    """Return the content of a run.json in the current version.

    Args:
        content: The stored content.
        version: Its format version.
    """
    if version >= 5:
        return content
    if version >= 3:
        return content | {"settings": _SETTINGS_OF_VERSION_5 | content["settings"]}
    settings = _IMPLICIT_RUN_SETTINGS | _SETTINGS_OF_VERSION_5 | content
    identity = {name: settings.pop(name, None) for name in ("world_size", "start", "data")}
    if identity["start"] is None and _has_implicit_plain_first_task(settings):
        settings["rule_from_task"] = 1
    # These versions did not record which settings were given, so any that a rerun omits has its stored value.
    return {"settings": settings, "unset_settings": sorted(settings), **identity}


def _has_implicit_plain_first_task(settings: JsonObject) -> bool:
    uses_lean = settings["rule"] == "turbo" and settings["sharpness_gate"] and settings["lean"] > 0
    return uses_lean and not settings["rule_from_task"] and "lean" not in settings["first_task"]


def migrate_task_manifest(content: JsonObject, version: int) -> JsonObject:
    """Return the content of a learner.json in the current version.

    Args:
        content: The stored content.
        version: Its format version.
    """
    if version >= 3:
        return content
    stored = dict(content["settings"])
    retired = {name for group in _RETIRED_DEFAULTS if group.items() <= stored.items() for name in group}
    settings = {name: value for name, value in stored.items() if name not in retired}
    return {"settings": settings, "history": content["history"], "checksums": {}}


def is_missing_in_format_v1(path: Path) -> bool:
    """Return whether a method's file is absent from a task of version 1, which may not have had it.

    Args:
        path: The file, in a task directory.
    """
    return not path.exists() and read_format_version(path.with_name(RULE_STATE_NAME)) == 1


def migrate_exemplars(state: dict[str, "Tensor"]) -> dict[str, "Tensor"]:
    """Complete an exemplar memory. In version 1 every class came in one task, and before 3 images kept their metadata.

    Args:
        state: The tensors of exemplars.safetensors.
    """
    class_sizes = state["class_sizes"]
    return {
        "appearances": class_sizes.new_ones(len(class_sizes)),
        "reencoded": class_sizes.new_zeros(()).bool(),
    } | state


def migrate_class_statistics(statistics: dict[str, "Tensor"], task_sizes: Sequence[int]) -> dict[str, "Tensor"]:
    """Add each task's `labels` to SLCA's statistics of version 1, in which a task had only new classes.

    Args:
        statistics: The tensors of class_statistics.safetensors.
        task_sizes: The number of classes that each task added.
    """
    bounds = pairwise(accumulate(task_sizes, initial=0))
    new_tensor = statistics["bias"].long().new_tensor
    return {f"labels.{task}": new_tensor(range(start, stop)) for task, (start, stop) in enumerate(bounds)} | statistics


def migrate_lda_statistics(statistics: dict[str, "Tensor"]) -> dict[str, "Tensor"]:
    """Add `drift_errors` to the default method's statistics of versions 3 to 5. Zeros give the head that they had.

    Args:
        statistics: The tensors of lda_statistics.safetensors that have no prefix.
    """
    return {"drift_errors": statistics["means"].new_zeros(len(statistics["means"]))} | statistics


def migrate_ridge_statistics(statistics: dict[str, "Tensor"], head_weight: "Tensor") -> dict[str, "Tensor"]:
    """Add the `penalty` to RanPAC's statistics of version 1. The head determines it, since λW = Q − GW.

    Args:
        statistics: The tensors of ridge_statistics.safetensors.
        head_weight: The weight of the task's head.
    """
    if "penalty" in statistics:
        return statistics
    weights = head_weight.detach().cpu().double().T
    penalty = ((statistics["correlation"] - statistics["gram"] @ weights) * weights).sum() / weights.square().sum()
    return statistics | {"penalty": penalty.nan_to_num().clamp(min=1)}


# Versions 1 and 2 stored the backbones of models with added modules under the internal names of transformers 5.27.
# A checkpoint inside a task uses those of the release that wrote it. The tables below must never change.

Weight = TypeVar("Weight")
Renamings = tuple[tuple[str, str], ...]
"""Pairs of a regular expression and its replacement, applied in order."""


def _get_attention_renamings(parent: str) -> Renamings:
    return (
        (r"\battention\.q_proj\.", f"attention.{parent}.query."),
        (r"\battention\.k_proj\.", f"attention.{parent}.key."),
        (r"\battention\.v_proj\.", f"attention.{parent}.value."),
        (r"\battention\.o_proj\.", "attention.output.dense."),
    )


_MLP: Renamings = ((r"\bmlp\.fc1\.", "intermediate.dense."), (r"\bmlp\.fc2\.", "output.dense."))
_VIT: Renamings = ((r"\.layers\.", ".encoder.layer."), *_get_attention_renamings("attention"), *_MLP)
_DINOV2: Renamings = (*_get_attention_renamings("attention"), (r"\bmlp\.down_proj\.", "mlp.weights_out."))
_RENAMINGS: dict[str, Renamings] = {
    "vit": _VIT,
    "vit_msn": _VIT,
    "deit": _VIT,
    "ijepa": _VIT,
    "beit": (
        *_VIT,
        (r"\.shared_position_bias\.", ".encoder.relative_position_bias."),
        (r"(?<=\d)\.relative_position_bias\.", ".attention.attention.relative_position_bias."),
    ),
    "dinov2": _DINOV2,
    "dinov2_with_registers": _DINOV2,
    "swin": (*_get_attention_renamings("self"), *_MLP, (r"\battention\.relative_position_bias\.", "attention.self.")),
    "segformer": (
        *_get_attention_renamings("self"),
        (r"\.stages\.(\d+)\.blocks\.", r".encoder.block.\1."),
        (r"\.stages\.(\d+)\.(patch_embeddings|layer_norm)\.", r".encoder.\2.\1."),
        (r"\.sequence_reduction\.sequence_reduction\.", ".self.sr."),
        (r"\.sequence_reduction\.layer_norm\.", ".self.layer_norm."),
        (r"\bmlp\.fc(\d)\.", r"mlp.dense\1."),
        (r"\.layernorm_before\.", ".layer_norm_1."),
        (r"\.layernorm_after\.", ".layer_norm_2."),
    ),
}
"""By model type, from the internal names of transformers 5.27 to those of `save_pretrained`. Others are equal."""
_SWIGLU_GATE, _SWIGLU_UP, _SWIGLU_FUSED = "mlp.gate_proj.", "mlp.up_proj.", "mlp.weights_in."
"""transformers 5.18 split the input projection of DINOv2-giant's MLP in two."""


def migrate_network_weights(
    weights: Mapping[str, Weight], model_type: str, concatenate: Callable[[list[Weight]], Weight]
) -> dict[str, Weight]:
    """Convert a network's weights from format version 1 or 2 to the names that `save_pretrained` writes.

    Args:
        weights: All or some of the weights, by their internal names in transformers 5.27.
        model_type: The `model_type` of the network's config.
        concatenate: Joins tensors along their first dimension, such as `torch.cat`.
    """
    renamings = _RENAMINGS.get(model_type, ())
    migrated = {_rename(name, renamings): weight for name, weight in weights.items()}
    if renamings is _DINOV2:
        for name in [name for name in migrated if _SWIGLU_GATE in name]:
            projections = [migrated.pop(name), migrated.pop(name.replace(_SWIGLU_GATE, _SWIGLU_UP))]
            migrated[name.replace(_SWIGLU_GATE, _SWIGLU_FUSED)] = concatenate(projections)
    return migrated


def match_weight_names(stored: Mapping[str, Weight], model_names: Collection[str]) -> dict[str, Weight]:
    """Rename a checkpoint's entries to the internal names of the installed transformers release.

    Args:
        stored: The checkpoint's weights, or its rule state, whose weight names follow a prefix such as `g_vf.`.
        model_names: The keys of the model's `state_dict()`.

    Returns:
        `stored` with the model's names. Entries that match no weight of the model keep their names.

    Raises:
        InputError: If the two releases divide the weights differently, so that the optimizer's state cannot be loaded.
    """
    is_model_fused = any(_SWIGLU_FUSED in name for name in model_names)
    is_checkpoint_fused = any(_SWIGLU_FUSED in name for name in stored)
    split_names = stored if is_model_fused else model_names
    if is_model_fused != is_checkpoint_fused and any(_SWIGLU_GATE in name for name in split_names):
        release = "5.17" if is_checkpoint_fused else "5.18 or later"
        raise InputError(
            f"This checkpoint divides DINOv2's SwiGLU weights as transformers {release} does. "
            "Resume with that release, or delete the checkpoint to restart from the previous task."
        )
    # DINOv2 is the only image classifier whose internal names differ between the supported releases.
    by_stable_name = {_rename(name, _DINOV2): name for name in model_names}

    def match_name(name: str) -> str:
        stable_name = _rename(name, _DINOV2)
        prefix, _, suffix = stable_name.partition(".")
        if stable_name not in by_stable_name and suffix in by_stable_name:
            return f"{prefix}.{by_stable_name[suffix]}"
        return by_stable_name.get(stable_name, name)

    return {match_name(name): weight for name, weight in stored.items()}


def _rename(name: str, renamings: Renamings) -> str:
    for pattern, replacement in renamings:
        name = re.sub(pattern, replacement, name)
    return name
