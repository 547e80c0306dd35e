"""Replaying a pass as a CUDA graph. At small batches, launching its kernels takes longer than running them."""

import logging
import pickle
import random
import warnings
from collections import Counter
from collections.abc import Callable, Hashable
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_flatten, tree_unflatten

from hf_cflat import compat
from hf_cflat.patching import has_hooks
from hf_cflat.trainer.module_snapshot import ModuleSnapshot

MIN_STEP_COUNT = 20
"""Fewer steps do not amortize the capture."""
WARMUP_PASS_COUNT = 2
"""The first may compile, and so synchronize. The last shows what every later pass does."""
MAX_GRAPH_COUNT = 3
"""Each graph keeps a gradient. An epoch's batches have two sizes."""
_SYNCHRONIZATION_WARNING = "called a synchronizing CUDA operation"

RunPass = Callable[[Any], Tensor]
"""Runs forward and backward on a tree of inputs, and returns the detached loss."""

logger = logging.getLogger("hf_cflat")


class _Graph(NamedTuple):
    graph: torch.cuda.CUDAGraph
    inputs: list[Any]
    loss: Tensor
    gradients: list[Tensor | None]


class PassGraphs:
    """Runs the first passes of each input signature eagerly, and replays the later ones. The results are the same.

    A graph runs no Python code, and reads the weights at their addresses. The rules and the optimizers update them in
    place, so one graph serves all passes of all steps.

    Args:
        model: A model on one CUDA device, whose forward reads no changing Python state outside a `ModuleSnapshot`.

    Attributes:
        replay_count: The number of passes that a graph has run.
    """

    def __init__(self, model: nn.Module) -> None:
        self.replay_count = 0
        self._modules = list(model.modules())
        self._weights = list(model.parameters())
        self._graphs: dict[Hashable, _Graph] = {}
        self._warmup_counts: Counter[Hashable] = Counter()
        self._pool = torch.cuda.graph_pool_handle()
        self._stream = _get_capture_stream(self._weights[0].device)
        self._is_enabled = True
        self._snapshot: ModuleSnapshot | None = None
        self._modes_in_training: tuple[bool, ...] = ()

    def set_training_mode(self) -> None:
        """Call the model's `train`, unless no mode has changed since the last call. The device waits while it runs."""
        if self._get_modes() != self._modes_in_training:
            self._modules[0].train()
            self._modes_in_training = self._get_modes()

    def run(self, run_pass: RunPass, inputs: Any) -> Tensor:
        """Return `run_pass(inputs)`. The gradients stay valid until the next call, and must be None before it.

        Args:
            run_pass: The pass. It must be the same computation in every call.
            inputs: A tree of tensors on the device, and of hashable constants.
        """
        if self._snapshot and self._snapshot.has_changed():
            self._disable("a module's attribute has changed during training")
        if not self._is_enabled or has_hooks(self._modules, self._weights):
            return run_pass(inputs)
        leaves, structure = tree_flatten(inputs)
        key = self._get_signature(leaves)
        if key not in self._warmup_counts and len(self._warmup_counts) == MAX_GRAPH_COUNT:
            return run_pass(inputs)
        if self._warmup_counts[key] < WARMUP_PASS_COUNT:
            self._warmup_counts[key] += 1
            loss, reason = self._warm_up(run_pass, inputs)
            if reason and self._warmup_counts[key] == WARMUP_PASS_COUNT:
                self._disable(reason)
            return loss
        try:
            graph = self._graphs[key] = self._graphs.get(key) or self._capture(run_pass, leaves, structure)
        except torch.OutOfMemoryError:
            self._disable("the capture ran out of memory")
        if not self._is_enabled:
            return run_pass(inputs)

        for static_input, leaf in zip(graph.inputs, leaves, strict=True):
            if isinstance(leaf, Tensor):
                static_input.copy_(leaf)
        graph.graph.replay()
        self.replay_count += 1
        for weight, gradient in zip(self._weights, graph.gradients, strict=True):
            weight.grad = gradient
        return graph.loss.clone()

    def close(self) -> None:
        """Free the graphs' memory, and run all later passes eagerly."""
        self._graphs.clear()
        self._snapshot = None
        self._is_enabled = False

    def _get_signature(self, leaves: list[Any]) -> Hashable:
        return (
            tuple((leaf.shape, leaf.dtype) if isinstance(leaf, Tensor) else leaf for leaf in leaves),
            tuple((weight.data_ptr(), weight.requires_grad) for weight in self._weights),
        )

    def _get_modes(self) -> tuple[bool, ...]:
        return tuple(module.training for module in self._modules)

    def _warm_up(self, run_pass: RunPass, inputs: Any) -> tuple[Tensor, str | None]:
        """Initialize the capture stream with a pass. Return its loss, and the reason if a graph cannot repeat it."""
        host_random_state, sync_debug_mode = _get_host_random_state(), torch.cuda.get_sync_debug_mode()
        self._stream.wait_stream(torch.cuda.current_stream())
        with warnings.catch_warnings(record=True) as caught, torch.cuda.stream(self._stream):
            warnings.filterwarnings("ignore", "Synchronization debug mode")
            warnings.filterwarnings("always", _SYNCHRONIZATION_WARNING)
            torch.cuda.set_sync_debug_mode("warn")
            try:
                loss = run_pass(inputs)
            finally:
                torch.cuda.set_sync_debug_mode(sync_debug_mode)
        torch.cuda.current_stream().wait_stream(self._stream)

        reason = None
        for warning in caught:
            if _SYNCHRONIZATION_WARNING in str(warning.message):
                reason = "the pass synchronizes with the device"
            else:
                warnings.showwarning(warning.message, warning.category, warning.filename, warning.lineno)
        if _get_host_random_state() != host_random_state:
            reason = "the pass draws random numbers on the host"
        # The graphs keep their activations, so an eager pass or an evaluation needs as much memory again.
        if not self._graphs and torch.cuda.memory_reserved() > torch.cuda.mem_get_info()[0]:
            reason = "training uses more than half of the device's memory"
        return loss, reason

    def _capture(self, run_pass: RunPass, leaves: list[Any], structure: Any) -> _Graph:
        self._snapshot = ModuleSnapshot(self._modules[0])
        graph = torch.cuda.CUDAGraph()
        static_inputs = [leaf.clone() if isinstance(leaf, Tensor) else leaf for leaf in leaves]
        try:
            # In the default mode, a data loader's thread would invalidate the capture by pinning memory.
            capture = torch.cuda.graph(graph, self._pool, self._stream, capture_error_mode="thread_local")
            with compat.hide_stream_capture(), capture:
                loss = run_pass(tree_unflatten(static_inputs, structure))
            return _Graph(graph, static_inputs, loss, [weight.grad for weight in self._weights])
        except RuntimeError as error:
            # An invalidated capture leaves the stream and the generator unusable, so there is no general fallback.
            error.add_note("This occurred while capturing a CUDA graph. Set cuda_graphs=False.")
            raise
        finally:
            for weight in self._weights:
                weight.grad = None

    def _disable(self, reason: str) -> None:
        logger.info(f"cuda_graphs has no effect, because {reason}.")
        self.close()


@cache
def _get_capture_stream(device: torch.device) -> torch.cuda.Stream:
    """Cached, because cuBLAS keeps a workspace for every stream that it has used."""
    return torch.cuda.Stream(device)


def _get_host_random_state() -> bytes:
    return pickle.dumps((random.getstate(), np.random.get_state(), torch.get_rng_state().numpy()))
