"""Continual fine-tuning of Hugging Face vision models with C-Flat Turbo."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from hf_cflat import auto

if TYPE_CHECKING:
    from hf_cflat.continual import ContinualConfig as ContinualConfig
    from hf_cflat.continual import ContinualLearner as ContinualLearner
    from hf_cflat.diagnostics import GradientDiagnostics as GradientDiagnostics
    from hf_cflat.errors import InputError as InputError
    from hf_cflat.errors import Interrupted as Interrupted
    from hf_cflat.errors import RegressionError as RegressionError
    from hf_cflat.errors import SaveError as SaveError
    from hf_cflat.trainer import CFlatTurboConfig as CFlatTurboConfig
    from hf_cflat.trainer import CFlatTurboTrainer as CFlatTurboTrainer

__version__ = "0.13.1"

auto.register()

# Exports load on first use, so that `hf-cflat --help` imports no torch.
_MODULE_OF = {
    "CFlatTurboConfig": "trainer",
    "CFlatTurboTrainer": "trainer",
    "ContinualConfig": "continual",
    "ContinualLearner": "continual",
    "GradientDiagnostics": "diagnostics",
    "InputError": "errors",
    "Interrupted": "errors",
    "RegressionError": "errors",
    "SaveError": "errors",
}
__all__ = list(_MODULE_OF)


def __getattr__(name: str) -> Any:
    if name not in _MODULE_OF:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_MODULE_OF[name]}"), name)
