"""Config classes for `AutoConfig`. This module loads while transformers is still importing, so models load lazily."""

from importlib import import_module
from typing import Any

from transformers.configuration_utils import PreTrainedConfig
from transformers.models.auto.configuration_auto import AutoConfig


class SavedTaskConfig(PreTrainedConfig):
    """The config of a saved task whose model has method-specific parts."""

    model_type = "hf_cflat"

    def __post_init__(self, **kwargs: Any) -> None:
        import_module("hf_cflat.auto.modeling")  # Registers the model class.
        super().__post_init__(**kwargs)


class LazyScratchResNetConfig(PreTrainedConfig):
    """Stands for `ScratchResNetConfig` until its module is imported."""

    model_type = "hf_cflat_resnet"

    @classmethod
    def from_dict(cls, config_dict: dict[str, Any], **kwargs: Any) -> Any:
        """Import and register the `scratch:` ResNet, and call `ScratchResNetConfig.from_dict`.

        Args:
            config_dict: The parsed config.json.
            **kwargs: Passed on unchanged.
        """
        return import_module("hf_cflat.models.scratch").ScratchResNetConfig.from_dict(config_dict, **kwargs)


AutoConfig.register(SavedTaskConfig.model_type, SavedTaskConfig)
AutoConfig.register(LazyScratchResNetConfig.model_type, LazyScratchResNetConfig)
