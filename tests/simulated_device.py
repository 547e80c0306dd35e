"""A second device for machines without a GPU. It computes on the CPU, and rejects what CUDA would for mixing devices.

A tensor's device is a mark on its storage, which its views share. Kernels, streams and memory are not simulated.
"""

from contextlib import contextmanager, nullcontext
from unittest.mock import patch

import torch
from accelerate import Accelerator
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves
from transformers import TrainingArguments

from hf_cflat import compat

DEVICE, HOST = torch.device("cpu", 1), torch.device("cpu")
# These accept any device in the arguments after the first, whose device the result has.
CROSS_DEVICE_FUNCTIONS = {
    *("copy_", "_foreach_copy_", "view_as", "expand_as", "reshape_as"),
    *("__set__", "__deepcopy__", "_has_compatible_shallow_copy_type"),
}
# Elementwise functions accept a scalar on the host. These do not.
STRICT_FUNCTIONS = {"stack", "cat", "clamp", "equal", "quantile"}


class DeviceMismatchError(AssertionError):
    """No handler of the package catches it, unlike CUDA's RuntimeError."""


def get_device(tensor):
    return DEVICE if getattr(tensor.untyped_storage(), "is_on_device", False) else HOST


def list_tensors(tree):
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor)]


def mark_tensors(tree, device):
    if device == DEVICE:
        for tensor in list_tensors(tree):
            tensor.untyped_storage().is_on_device = True
    return tree


def move_tensor(tensor, *args, copy=False, memory_format=torch.preserve_format, **kwargs):
    device, dtype, *_ = torch._C._nn._parse_to(*args, **kwargs)
    if args and isinstance(args[0], Tensor):
        device = get_device(args[0])
    device = device or get_device(tensor)
    copy = copy or device != get_device(tensor)
    return mark_tensors(tensor.to(dtype=dtype, copy=copy, memory_format=memory_format), device)


def check_devices(name, operands, device):
    for tensor in list_tensors(operands):
        is_allowed_scalar = tensor.ndim == 0 and device == DEVICE and name not in STRICT_FUNCTIONS
        if get_device(tensor) != device and not is_allowed_scalar:
            raise DeviceMismatchError(f"{name} on {device} got a tensor on {get_device(tensor)}.")


def check_indexing(name, tensor, index, *value):
    """Indices may be on the host. A slice copies its value from any device, and an index array does not."""
    parts = index if isinstance(index, tuple) else (index,)
    arrays = [part for part in parts if not isinstance(part, int | slice | None) and getattr(part, "ndim", 1)]
    arrays = [part for part in arrays if part is not ...]
    if get_device(tensor) == HOST:
        check_devices(name, arrays, HOST)
    if arrays:
        check_devices(name, value, get_device(tensor))


class DeviceMode(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        name, kwargs = function.__name__, kwargs or {}
        devices = [get_device(tensor) for tensor in list_tensors((args, kwargs))]
        device = DEVICE if DEVICE in devices else HOST
        if function == Tensor.device.__get__ and device == DEVICE:
            return DEVICE
        if function == Tensor.is_cpu.__get__ and device == DEVICE:
            return False
        if name in ("to", "type_as", "cpu") and not args[0].is_meta and "meta" not in map(str, args[1:2]):
            return move_tensor(*args, **kwargs) if name != "cpu" else move_tensor(args[0], HOST)
        if name in ("numpy", "__array__") and device == DEVICE and not kwargs.get("force"):
            raise DeviceMismatchError("NumPy cannot read a tensor on the device.")

        if kwargs.get("device") is not None:
            device = torch.device(kwargs["device"])
            if name in ("as_tensor", "asarray") and isinstance(args[0], Tensor):
                return move_tensor(args[0], **kwargs)
            if name in ("as_tensor", "asarray") and device == DEVICE:
                return mark_tensors(function(*args, **kwargs).clone(), device)
        elif name in CROSS_DEVICE_FUNCTIONS or name in ("__getitem__", "__setitem__"):
            device = devices[0]
            if name.endswith("item__"):
                check_indexing(name, *args)
        elif name == "tensor":
            device = devices[0] if args and isinstance(args[0], Tensor) else HOST
        else:
            is_in_place = name.endswith("_") and not name.endswith("__") and devices
            check_devices(name, (args, kwargs), device := devices[0] if is_in_place else device)
        if kwargs.get("generator") is not None and device == DEVICE:
            raise DeviceMismatchError(f"{name} on the device got a generator on the host.")
        return mark_tensors(function(*args, **kwargs), device)


@contextmanager
def simulate_device():
    """Make `DEVICE` the device of every trainer and learner inside the block."""
    with (
        patch.object(TrainingArguments, "device", property(lambda args: args._setup_devices and DEVICE)),
        patch.object(Accelerator, "device", DEVICE),
        patch.object(compat, "remove_cpu_device_index", lambda args: nullcontext()),
        DeviceMode(),
    ):
        yield
