"""A `transformers.Trainer` that steps by one of the update rules."""

from hf_cflat.trainer.config import CFlatTurboConfig
from hf_cflat.trainer.trainer import CFlatTurboTrainer

__all__ = ["CFlatTurboConfig", "CFlatTurboTrainer"]
