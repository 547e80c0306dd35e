"""The settings that methods read, and the parser of `method_options`."""

import json
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from typing import Any, Literal, TypeVar

from hf_cflat.errors import InputError, wrap_errors

DEFAULT_MEMORY_SIZE = 2000

Options = TypeVar("Options")


@dataclass
class MethodSettings:
    """The settings that a `Method` reads. `MethodConfig` adds their validation against the registry."""

    method: str = field(default="damped_lda", metadata={"help": "The name of a registered continual-learning method."})
    method_options: dict | str | None = field(
        default=None, metadata={"help": 'Settings of one method, such as {"projection_width": 2000} for ranpac.'}
    )
    memory_size: int | None = field(
        default=None, metadata={"help": f"Number of exemplars over all classes. Default: {DEFAULT_MEMORY_SIZE}."}
    )
    memory_per_class: int | None = field(
        default=None, metadata={"help": "Number of exemplars of each class, instead of memory_size."}
    )
    distillation_temperature: float = field(
        default=2.0, metadata={"help": "Softmax temperature of the teacher and the student in iCaRL, WA and LwF (τ)."}
    )
    head_init: Literal["zeros", "uniform"] = field(
        default="zeros",
        metadata={"help": "Initialization of new classes' head rows. Random rows disturb a pretrained backbone."},
    )
    lora_rank: int | None = field(
        default=None,
        metadata={"help": "Train the backbone by LoRA of this rank, merged after each task. 0 turns it off."},
    )
    label_smoothing_factor: float = field(default=0.0, metadata={"help": "Label smoothing of the cross-entropy."})

    def parse_options(self, options_class: type[Options]) -> Options:
        """Return `method_options` as an instance of a method's options dataclass.

        Args:
            options_class: A dataclass whose fields all have defaults. A value must have its default's type.

        Raises:
            InputError: An option is unknown, has the wrong type or is out of range.
        """
        defaults = asdict(options_class())  # type: ignore[call-overload]
        options = read_options(self.method_options)
        for name, value in options.items():
            if name not in defaults:
                raise InputError(
                    f"{self.method} has no option {name!r}. Its options are: {', '.join(defaults) or 'none'}."
                )
            expected_type = type(defaults[name])
            if expected_type is float:
                with suppress(ValueError, TypeError):  # YAML parses 1e-3 as a string.
                    options[name] = float(value)
            if type(options[name]) is not expected_type:
                raise InputError(
                    f"method_options has {name}={value!r}. Use a value like its default, {defaults[name]!r}."
                )
        return options_class(**options)


def read_options(options: dict | str | None) -> dict[str, Any]:
    """Return `method_options` as a new dictionary.

    Args:
        options: A dictionary, a JSON object as a string, or None for no options.

    Raises:
        InputError: `options` is none of these.
    """
    with wrap_errors("Cannot read method_options", 'Write them as {"name": value}.', ValueError, TypeError):
        return dict(json.loads(options) if isinstance(options, str) else options or {})
