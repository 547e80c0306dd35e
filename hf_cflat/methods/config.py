"""The method settings, validated against the registry."""

from dataclasses import dataclass
from typing import Any

from hf_cflat.errors import InputError
from hf_cflat.methods.base import METHODS
from hf_cflat.methods.settings import MethodSettings, read_options
from hf_cflat.models import Backbone, Classifier, Preprocessing
from hf_cflat.validation import BELOW_ONE, COUNT, COUNT_OR_ZERO, POSITIVE, check_choice, check_ranges


@dataclass
class MethodConfig(MethodSettings):
    """Selects a registered method, validates its settings, and builds its model. `MethodSettings` has the fields."""

    def __post_init__(self) -> None:
        self.method = str(self.method).lower()
        check_choice("method", self.method, sorted(METHODS))
        check_choice("head_init", self.head_init, ("zeros", "uniform"))
        check_ranges(
            self,
            memory_size=COUNT,
            memory_per_class=COUNT,
            distillation_temperature=POSITIVE,
            lora_rank=COUNT_OR_ZERO,
            label_smoothing_factor=BELOW_ONE,
        )
        if self.memory_size and self.memory_per_class:
            raise InputError("memory_size and memory_per_class are both set. Keep one of them.")
        if self.lora_rank and not METHODS[self.method].takes_lora:
            supported = ", ".join(sorted(name for name, method in METHODS.items() if method.takes_lora))
            raise InputError(f"method={self.method!r} cannot use LoRA. Omit lora_rank, or use one of: {supported}.")
        options = self.options()
        self.method_options = {name: getattr(options, name) for name in read_options(self.method_options)}

    def build(self, backbone: Backbone, preprocessing: Preprocessing) -> Classifier:
        """Return the method's model, with no classes yet.

        Args:
            backbone: The feature extractor.
            preprocessing: The backbone's image preprocessing.
        """
        return METHODS[self.method].model_class(backbone, preprocessing, self.options())

    def options(self) -> Any:
        """Return `method_options` as an instance of the method's `options_class`."""
        return self.parse_options(METHODS[self.method].options_class)
