"""Temporary changes to the attributes of third-party objects, and detecting a user's changes to a model."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from torch import Tensor, nn

_LIBRARY_PREFIXES = ("torch.", "torchvision.", "transformers.", "timm.", "peft.", "hf_cflat.")

Patch = tuple[object, dict[str, object]]
"""An object, and the attributes to set on it."""


@contextmanager
def patch_attributes(owner: object, **attributes: object) -> Iterator[None]:
    """Set instance attributes inside the block, and restore the previous ones afterwards.

    Args:
        owner: The object to patch. Its `__setattr__` and `__delattr__` are bypassed.
        **attributes: The temporary values. They may shadow class attributes and methods.
    """
    previous = {name: value for name, value in vars(owner).items() if name in attributes}
    vars(owner).update(attributes)
    try:
        yield
    finally:
        for name in attributes:
            del vars(owner)[name]
        vars(owner).update(previous)


@contextmanager
def apply_patches(patches: Iterable[Patch]) -> Iterator[None]:
    """Apply `patch_attributes` to several objects.

    Args:
        patches: Each object, with its temporary attributes.
    """
    with ExitStack() as stack:
        for owner, attributes in patches:
            stack.enter_context(patch_attributes(owner, **attributes))
        yield


def is_library_instance(instance: object) -> bool:
    """Return whether an object's class is from this package or from its model libraries, and so not the user's.

    Args:
        instance: Any object.
    """
    return type(instance).__module__.startswith(_LIBRARY_PREFIXES)


def find_image_classifier(model: Any) -> Any:
    """Return the transformers image classifier that `model` is or that PEFT has wrapped in it, or None.

    Args:
        model: Any model.
    """
    network = model.get_base_model() if hasattr(model, "get_base_model") else model
    return network if type(network).__name__.endswith("ForImageClassification") else None


def has_custom_modules(modules: Sequence["nn.Module"]) -> bool:
    """Return whether a model has a module of the user's own class, or one whose `forward` has been replaced.

    Args:
        modules: The model's `modules()`. The first one's `forward` is exempt, since Accelerate replaces it.
    """
    return not all(map(is_library_instance, modules)) or any("forward" in vars(module) for module in modules[1:])


def has_hooks(modules: Iterable["nn.Module"], weights: Iterable["Tensor"] = ()) -> bool:
    """Return whether a pass calls a hook.

    Args:
        modules: The modules to check.
        weights: The weights to check.
    """
    return any(
        module._forward_hooks or module._forward_pre_hooks or module._backward_hooks or module._backward_pre_hooks
        for module in modules
    ) or any(weight._backward_hooks or weight._post_accumulate_grad_hooks for weight in weights)
