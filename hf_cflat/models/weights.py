"""The weight names of a saved model that has method-specific parts.

transformers renames its modules between releases, but keeps reading the names that `save_pretrained` writes. So each
backbone or branch is stored as `MODULE/NAME` with such a name, and the method's own parts keep their names.
"""

from copy import deepcopy
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from transformers.core_model_loading import revert_weight_conversion

from hf_cflat.formats.migrations import migrate_network_weights
from hf_cflat.models.backbone import Backbone
from hf_cflat.models.branches import Branch
from hf_cflat.models.networks import load_weights
from hf_cflat.patching import patch_attributes

SEPARATOR = "/"


@dataclass(frozen=True)
class _NetworkPart:
    """A backbone or a branch.

    Attributes:
        name: The module's name in the classifier.
        network: The network that the weights come from.
        prefixes: Pairs of a weight name's prefix in the classifier, and the corresponding prefix in `network`.
    """

    name: str
    network: Any
    prefixes: dict[str, str]


def export_weights(classifier: nn.Module, backbone: Backbone) -> dict[str, Tensor]:
    """Return a classifier's weights under their stored names.

    Args:
        classifier: The model to save.
        backbone: The backbone that its branches were cut from.
    """
    stored = dict(classifier.state_dict())
    for part in _find_network_parts(classifier, backbone):
        weights = _pop_weights(stored, part.prefixes)
        # Without the conversions recorded at loading, the names do not depend on the checkpoint that a run began with.
        with patch_attributes(part.network, _weight_conversions=None):
            weights = revert_weight_conversion(part.network, weights)
        # save_pretrained writes a timm model without the wrapper's prefix.
        stored |= _add_prefix({name.removeprefix("timm_model."): weight for name, weight in weights.items()}, part)
    return stored


def import_weights(classifier: nn.Module, backbone: Backbone, stored: dict[str, Tensor]) -> None:
    """Load stored weights of any format version into a classifier.

    Args:
        classifier: A model of the saved shape.
        backbone: The backbone that its branches were cut from.
        stored: The content of model.safetensors.

    Raises:
        RuntimeError: If a weight is missing, unexpected or of another shape.
    """
    parts = _find_network_parts(classifier, backbone)
    state = dict(stored)
    if not any(SEPARATOR in name for name in stored):  # Format versions 1 and 2.
        for part in parts:
            weights = _pop_weights(state, part.prefixes)
            state |= _add_prefix(migrate_network_weights(weights, part.network.config.model_type, torch.cat), part)
    expected_names = classifier.state_dict().keys()
    trunk: dict[str, Tensor] = {}
    for part in parts:
        weights = _pop_weights(state, {f"{part.name}{SEPARATOR}": ""})
        if isinstance(classifier.get_submodule(part.name), Branch):
            weights = trunk | weights  # Spares transformers the initialization of all the other weights.
        elif part.network is backbone.network:
            trunk = weights
        network, missing_names = load_weights(type(part.network), None, deepcopy(part.network.config), weights)
        loaded = {name: weight for name, weight in network.state_dict().items() if name not in missing_names}
        renamed = _pop_weights(loaded, {source: target for target, source in part.prefixes.items()})
        state |= {name: weight for name, weight in renamed.items() if name in expected_names}
    classifier.load_state_dict(state)


def _find_network_parts(classifier: nn.Module, backbone: Backbone) -> list[_NetworkPart]:
    parts = []
    for name, module in classifier.named_modules():
        if isinstance(module, Backbone):
            parts.append(_NetworkPart(name, module.network, {f"{name}.network.": ""}))
        elif isinstance(module, Branch):
            prefixes = {f"{name}.{child}.": f"{source}." for child, source in module.source_names.items()}
            parts.append(_NetworkPart(name, backbone.network, prefixes))
    return parts


def _pop_weights(weights: dict[str, Tensor], prefixes: dict[str, str]) -> dict[str, Tensor]:
    """Remove the weights that start with a key of `prefixes`, and return them with its value in its place."""
    popped = {}
    for old_prefix, new_prefix in prefixes.items():
        for name in [name for name in weights if name.startswith(old_prefix)]:
            popped[new_prefix + name.removeprefix(old_prefix)] = weights.pop(name)
    return popped


def _add_prefix(weights: dict[str, Tensor], part: _NetworkPart) -> dict[str, Tensor]:
    return {f"{part.name}{SEPARATOR}{name}": weight for name, weight in weights.items()}
