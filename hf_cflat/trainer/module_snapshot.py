"""Detecting a change to the Python state of a model, which a CUDA graph would not follow."""

from copy import copy
from typing import Any

from torch import Tensor, nn

_SAVED_CONFIG_KEYS = ("architectures", "dtype", "transformers_version")
"""`save_pretrained` assigns these, and no forward reads them."""


class ModuleSnapshot:
    """The attributes of a model's modules and configs, with the items of those that are lists or dicts.

    Args:
        model: The model to watch. In-place changes of its tensors are ignored.
    """

    def __init__(self, model: nn.Module) -> None:
        self._containers: list[Any] = []
        configs = {}
        for module in model.modules():
            attributes = vars(module)
            # The many dicts of hooks would make the comparison several times slower. `has_hooks` covers them.
            values = (value for name, value in attributes.items() if "hooks" not in name)
            self._containers += [attributes, *(value for value in values if isinstance(value, list | dict))]
            if hasattr(attributes.get("config"), "__dict__"):
                configs[id(module.config)] = module.config
        self._configs = list(configs.values())
        self._tensors = [
            value
            for container in self._containers
            for value in (container.values() if isinstance(container, dict) else container)
            if isinstance(value, Tensor)
        ]
        self._state = [copy(part) for part in self._get_state()]

    def has_changed(self) -> bool:
        """Return whether an attribute or an item was added, removed or changed, or a tensor has another storage."""
        try:
            return self._get_state() != self._state
        except (RuntimeError, ValueError):  # A tensor or an array was replaced, so the comparison has no truth value.
            return True

    def _get_state(self) -> list[Any]:
        config_states = (vars(config) | dict.fromkeys(_SAVED_CONFIG_KEYS) for config in self._configs)
        return [*self._containers, *config_states, list(map(Tensor.data_ptr, self._tensors))]
