"""Update rules that seek flat minima. They depend on PyTorch only."""

from hf_cflat.optim.config import RuleConfig
from hf_cflat.optim.counts import StepCounts
from hf_cflat.optim.passes import NonFiniteGradient, check_trainable_weights
from hf_cflat.optim.rule import UpdateRule
from hf_cflat.optim.rule_registry import RULES

__all__ = ["RULES", "NonFiniteGradient", "RuleConfig", "StepCounts", "UpdateRule", "check_trainable_weights"]
