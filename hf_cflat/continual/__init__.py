"""Learning task after task."""

from hf_cflat.continual.config import ContinualConfig
from hf_cflat.continual.learner import ContinualLearner

__all__ = ["ContinualConfig", "ContinualLearner"]
