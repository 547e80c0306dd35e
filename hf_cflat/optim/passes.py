"""The passes of one step: the same batch and the same dropout mask, at several points in weight space."""

import math
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from hf_cflat.errors import InputError
from hf_cflat.optim.vectors import Vector, VectorSpace, combine, copy


class NonFiniteGradient(FloatingPointError):
    """A pass gave an infinite or NaN loss or gradient. The step has been rolled back."""


def check_trainable_weights(model: nn.Module) -> None:
    """Raise `InputError` if a trainable weight has half precision, in which a perturbation would be rounded away.

    Args:
        model: The model to check.
    """
    for name, weight in model.named_parameters():
        if weight.requires_grad and weight.dtype in (torch.float16, torch.bfloat16):
            raise InputError(
                f"The trainable weight {name} is {weight.dtype}, which rounds small steps away. "
                "Load the model with dtype=torch.float32, and use bf16 autocast (bf16=True) for speed."
            )


class BufferBackup:
    """A reusable copy of some modules' own buffers.

    Args:
        modules: The modules. Their submodules are not included.
    """

    def __init__(self, modules: Iterable[nn.Module]) -> None:
        self._modules = list(modules)
        self._buffers: dict[torch.dtype, Vector] = {}
        self._backups: dict[torch.dtype, Vector] = {}

    def save(self) -> None:
        """Copy the buffers into the backup."""
        self._buffers = {}  # By dtype, since a mixed list is copied with one kernel for each tensor.
        for module in self._modules:
            for buffer in module._buffers.values():
                if buffer is not None:
                    self._buffers.setdefault(buffer.dtype, []).append(buffer)
        for dtype, buffers in self._buffers.items():
            if _get_shapes(self._backups.get(dtype, [])) != _get_shapes(buffers):
                self._backups[dtype] = [torch.empty_like(buffer) for buffer in buffers]
            copy(self._backups[dtype], buffers)

    def restore(self) -> None:
        """Copy the backup into the buffers that `save` has read."""
        for dtype, buffers in self._buffers.items():
            copy(buffers, self._backups[dtype])


def _get_shapes(tensors: Vector) -> list[torch.Size]:
    return [tensor.shape for tensor in tensors]


class Passes:
    """Runs a step's passes. The constructor runs the first, which sets `loss` and the gradient's `norm`.

    Args:
        buffers: The model's buffers, which only the first pass may change.
        space: The trainable weights, and the rule's buffers.
        closure: Computes the batch's loss, calls `backward` on it and returns it.
    """

    def __init__(self, buffers: BufferBackup, space: VectorSpace, closure: Callable[[], Tensor]) -> None:
        self.buffers = buffers
        self.space = space
        self.closure = closure
        self.count = 0
        self._device = space.weights[0].device
        if torch.is_autocast_enabled(self._device.type):
            raise InputError(
                "A step cannot run inside torch.autocast, whose cached weights hide the perturbation. "
                "Open autocast inside the closure, around the forward pass only."
            )
        self._random_state = self._get_random_state()
        self._indices_with_gradient: set[int] = set()
        self.loss, self.norm = self._run_pass()

    def get_gradient(self) -> Vector:
        """Return `.grad`, to read or to modify. A weight that no pass has used gets zeros here, and keeps None."""
        gradient = [torch.zeros_like(weight) if weight.grad is None else weight.grad for weight in self.space.weights]
        for index in self._indices_with_gradient:
            if self.space.weights[index].grad is None:
                self.space.weights[index].grad = gradient[index]
        return gradient

    @contextmanager
    def preserve_model_state(self) -> Iterator[None]:
        """Restore the weights, the buffers and the random state after the block's passes."""
        self.buffers.save()
        random_state = self._get_random_state()
        try:
            with self.space.preserve_weights():
                yield
        finally:
            self.buffers.restore()
            self._set_random_state(random_state)

    def perturb_and_backward(self, factor: float, from_origin: bool = False) -> float:
        """Move the weights along `.grad`, compute the gradient there, and return its norm.

        Args:
            factor: Multiplies `.grad` to give the perturbation.
            from_origin: Whether to start from the unperturbed weights, and not from the current ones.
        """
        start = self.space.buffers["origin"] if from_origin else self.space.weights
        combine(self.space.weights, start, self.get_gradient(), factor)
        self._set_random_state(self._random_state)
        return self._run_pass()[1]

    def _run_pass(self) -> tuple[Tensor, float]:
        for weight in self.space.weights:
            weight.grad = None
        with torch.enable_grad():
            loss = self.closure().detach()
        self.count += 1
        gradients = {index: weight.grad for index, weight in enumerate(self.space.weights) if weight.grad is not None}
        if not gradients:
            raise InputError("The closure left no gradient. Call loss.backward() in it.")
        self._indices_with_gradient.update(gradients)
        norm = self.space.norm(list(gradients.values()), loss=loss)
        if not math.isfinite(norm):
            raise NonFiniteGradient(
                f"In pass {self.count} of a step, the loss ({loss.mean():g}) or its gradient is not finite. "
                "Lower the learning rate, and check the data for NaN."
            )
        return loss, norm

    def _get_random_state(self) -> list[Tensor]:
        states = [torch.get_rng_state()]
        if self._device.type != "cpu":
            states.append(torch.get_device_module(self._device).get_rng_state(self._device))
        return states

    def _set_random_state(self, states: list[Tensor]) -> None:
        torch.set_rng_state(states[0])
        if self._device.type != "cpu":
            torch.get_device_module(self._device).set_rng_state(states[1], self._device)
