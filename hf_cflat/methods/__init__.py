"""Continual-learning methods, one to a file. Importing one registers it."""

from hf_cflat.methods import (  # noqa: F401
    aper,
    coda_prompt,
    damped_lda,
    der,
    derpp,
    dualprompt,
    ease,
    ewc,
    fecam,
    finetune,
    icarl,
    l2p,
    lwf,
    memo,
    multilayer_lda,
    ranpac,
    replay,
    simplecil,
    slca,
    wa,
)
from hf_cflat.methods.base import METHODS, Batch, Encode, Method, register_method
from hf_cflat.methods.config import MethodConfig

__all__ = ["METHODS", "Batch", "Encode", "Method", "MethodConfig", "register_method"]
