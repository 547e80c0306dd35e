"""Registers this package's model types with the Auto classes, so that `pipeline` loads every task directory."""

from importlib import import_module

from wrapt import register_post_import_hook


def register() -> None:
    """Register the model types once `AutoConfig` is imported. Importing transformers now would import torch."""
    register_post_import_hook(
        lambda _: import_module(f"{__name__}.configuration"), "transformers.models.auto.configuration_auto"
    )
