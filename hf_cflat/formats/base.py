"""The base class, field types and parser that the schemas of stored JSON share."""

from collections.abc import Sized
from typing import Annotated, TypeVar

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, ValidationError

from hf_cflat.serialization import READABLE_VERSIONS


def _validate_version(version: int) -> int:
    if version not in READABLE_VERSIONS:
        raise ValueError(f"Version {version} is not one that this hf_cflat reads")
    return version


Count = Annotated[int, Field(strict=True, ge=0, le=2**63)]
# The bounds keep a plot's arithmetic finite.
Number = Annotated[float, Field(strict=True, allow_inf_nan=False, ge=-1e100, le=1e100)]
NonNegative = Annotated[Number, Field(ge=0)]
# A mean of percentages can round to just above 100.
Percent = Annotated[NonNegative, Field(le=100 + 1e-6)]
FormatVersion = Annotated[int, Field(strict=True), AfterValidator(_validate_version)]


class StoredModel(BaseModel):
    """An immutable JSON object. Keys that a subclass does not declare are ignored."""

    model_config = ConfigDict(frozen=True, protected_namespaces=())


ModelT = TypeVar("ModelT", bound=BaseModel)


def parse_model(model_class: type[ModelT], content: object) -> ModelT:
    """Validate parsed JSON against a schema.

    Args:
        model_class: The schema.
        content: The result of `json.loads`.

    Raises:
        ValueError: With one line that names the first invalid key, such as `tasks[0].steps`.
    """
    try:
        return model_class.model_validate(content)
    except ValidationError as error:
        first_error = error.errors()[0]
        json_path = "".join(f"[{key}]" if isinstance(key, int) else f".{key}" for key in first_error["loc"])
        message = first_error["msg"].removeprefix("Value error, ")
        raise ValueError(f"{json_path.removeprefix('.')}: {message}" if json_path else message) from error


def validate_length(name: str, values: Sized | None, expected: int) -> None:
    """Raise a `ValueError` if a list has another length than `expected`.

    Args:
        name: The list's JSON path, for the message.
        values: The list. None, for an absent key, is valid.
        expected: The required length.
    """
    if values is not None and len(values) != expected:
        raise ValueError(f"{name} has length {len(values)}, not {expected}")
