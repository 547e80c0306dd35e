"""Gates decide whether a step takes more passes."""

import math
import random

from hf_cflat.optim.config import RuleConfig
from hf_cflat.optim.rule_registry import GateKind


class Gate:
    """Triggers on every step. Subclasses keep all their state in `statistics`."""

    def __init__(self) -> None:
        self.statistics: dict[str, float] = {}

    def should_trigger(self, squared_norm: float, step: int) -> bool:
        """Update the statistics with an observation, and return whether the gate triggers.

        Args:
            squared_norm: ‖g‖² or ‖g_0‖², without any loss scale.
            step: The index of the current step.
        """
        return True


class BernoulliGate(Gate):
    """SS-SAM's gate. Its draw depends on the seed and the step only, so all ranks and a resumed run agree.

    Args:
        probability: The probability of triggering.
        seed: The seed of the draws.
    """

    def __init__(self, probability: float, seed: int) -> None:
        super().__init__()
        self.probability = probability
        self.seed = seed

    def should_trigger(self, squared_norm: float, step: int) -> bool:
        return random.Random(f"{self.seed}/{step}").random() < self.probability


class TrendGate(Gate):
    """Triggers on its first observation, and when a squared norm exceeds its moving average by a threshold.

    Args:
        config: Supplies `ema_decay`, `trigger_threshold` and `trigger_spread`.
        annealing_steps: If given, the threshold moves from c to −c over this many steps, as in AE-SAM.
    """

    def __init__(self, config: RuleConfig, annealing_steps: int | None = None) -> None:
        self.config = config
        self.annealing_steps = annealing_steps
        self.statistics = {"mean": 0.0, "variance": 0.0, "observations": 0}

    def should_trigger(self, squared_norm: float, step: int) -> bool:
        decay, observations = self.config.ema_decay, self.statistics["observations"]
        if observations == 0:
            self.statistics = {"mean": squared_norm, "variance": 0.0, "observations": 1}
            return True
        mean = decay * self.statistics["mean"] + (1 - decay) * squared_norm
        variance = decay * self.statistics["variance"] + (1 - decay) * (squared_norm - mean) ** 2
        self.statistics = {"mean": mean, "variance": variance, "observations": observations + 1}
        spread = math.sqrt(variance) if self.config.trigger_spread == "std" else variance
        progress = min(step / self.annealing_steps, 1) if self.annealing_steps else 0
        return squared_norm > mean + self.config.trigger_threshold * (1 - 2 * progress) * spread


class EnergyGate(Gate):
    """C-Flat++'s gate: triggers when ‖g‖ reaches a sigmoid whose height tracks it. The constants are `infty`'s."""

    INITIAL_HEIGHT, STEEPNESS, MIDPOINT = 5.0, 0.01, 80

    def __init__(self) -> None:
        self.statistics = {"height": self.INITIAL_HEIGHT}

    def should_trigger(self, squared_norm: float, step: int) -> bool:
        height = self.statistics["height"]
        error = height / (1 + math.exp(-self.STEEPNESS * (step + 1 - self.MIDPOINT))) - math.sqrt(squared_norm)
        self.statistics = {"height": height - error}
        return error <= 0


def build_gate(kind: GateKind, enabled: bool, config: RuleConfig, seed: int, total_steps: int | None) -> Gate | None:
    """Return a rule's gate, or None if the rule omits the term that the gate controls.

    Args:
        kind: The kind of gate in the rule's `RuleSpec`.
        enabled: If false, the gate triggers on every step.
        config: The rule's settings.
        seed: The seed of a `BernoulliGate`.
        total_steps: The task's length, over which an annealed gate moves its threshold.
    """
    match kind:
        case "never":
            return None
        case "bernoulli" if enabled:
            return BernoulliGate(config.sam_probability, seed)
        case "trend" if enabled:
            return TrendGate(config)
        case "annealed_trend" if enabled:
            return TrendGate(config, total_steps)
        case "energy" if enabled:
            return EnergyGate()
    return Gate()
