"""Measurements that do not affect training: the drift of the gradients, and the flatness of the loss."""

from hf_cflat.diagnostics.callback import GradientDiagnostics
from hf_cflat.diagnostics.flatness import FlatnessConfig, measure_flatness

__all__ = ["FlatnessConfig", "GradientDiagnostics", "measure_flatness"]
