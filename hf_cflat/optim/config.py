"""Settings of the update rules."""

from dataclasses import dataclass, field, fields
from typing import Literal

from hf_cflat.errors import InputError
from hf_cflat.optim.rule_registry import RULES
from hf_cflat.validation import (
    BELOW_ONE,
    COUNT,
    FINITE,
    FRACTION,
    NON_NEGATIVE,
    POSITIVE,
    Range,
    check_choice,
    check_ranges,
)

ASSUMED_NUM_TASKS = 10

_STEPS = Range("an integer of 0 or more", lambda steps: isinstance(steps, int) and steps >= 0)


@dataclass
class RuleConfig:
    """Settings of C-Flat Turbo ("A Faster Path to Continual Learning", CVPR 2026) and related rules.

    The plain loop, the trainer, the learner and the command line share these defaults.
    Each field's `help` documents it.
    """

    rule: str = field(default="turbo", metadata={"help": f"The update rule: {', '.join(RULES)}."})
    rho: float = field(
        default=0.05, metadata={"help": "Radius around the weights within which the loss should stay low (ρ)."}
    )
    flatness_weight: float = field(default=0.2, metadata={"help": "Weight of the flatness gradient (λ)."})
    reuse_scale: float = field(
        default=0.1,
        metadata={"help": "Relative norm of a cached direction in a shortcut (β). The paper's 0.8 harms short tasks."},
    )
    reuse_interval: int = field(
        default=5, metadata={"help": "Steps for which a cached direction lasts (k_0). Larger is faster but staler."}
    )
    reuse_growth: int = field(
        default=10, metadata={"help": "Steps that turbo adds to reuse_interval over all tasks. 0 keeps it constant."}
    )
    ema_decay: float = field(default=0.9, metadata={"help": "Decay of the moving averages that the gates keep (δ)."})
    trigger_threshold: float = field(
        default=1.0,
        metadata={"help": "Spreads above its average at which a squared norm triggers a gate (c)."},
    )
    trigger_spread: Literal["std", "variance"] = field(
        default="std", metadata={"help": "A gate's unit of spread. With variance, it depends on the loss's scale."}
    )
    max_passes: float = field(
        default=1.25,
        metadata={"help": "Turbo's limit on the mean passes a step in a task. 4 sets no limit, as in the paper."},
    )
    lean: float = field(
        default=0.0,
        metadata={"help": "Above 0, turbo perturbs along its last gradient, by up to this multiple of rho, ungated."},
    )
    # Perturbed uphill, a zero head is a wrong one, and the backbone's first updates then destroy its features.
    plain_steps: int = field(
        default=2, metadata={"help": "The first steps of a task that use the plain gradient, while a new head is zero."}
    )
    min_steps: int = field(default=0, metadata={"help": "Turbo uses the plain gradient in a task of fewer steps."})
    sam_probability: float = field(default=0.5, metadata={"help": "Share of steps on which sssam takes a SAM step."})
    sharpness_gate: bool = field(default=True, metadata={"help": "Off: every step goes beyond the plain gradient."})
    flatness_gate: bool = field(default=True, metadata={"help": "Off: every triggered step adds the flatness term."})
    sharpness_cache: bool = field(default=True, metadata={"help": "Off: the sharpness gradient is always exact."})
    flatness_cache: bool = field(default=True, metadata={"help": "Off: the flatness gradient is always exact."})

    def __post_init__(self) -> None:
        self.rule = str(self.rule).lower()
        check_choice("rule", self.rule, RULES)
        check_choice("trigger_spread", self.trigger_spread, ("std", "variance"))
        for setting in fields(RuleConfig):
            if getattr(self, setting.name) is None:
                raise InputError(f"{setting.name}=None is invalid. Omit it to get the default, {setting.default}.")
        check_ranges(
            self,
            rho=POSITIVE,
            flatness_weight=NON_NEGATIVE,
            reuse_scale=NON_NEGATIVE,
            reuse_interval=COUNT,
            reuse_growth=NON_NEGATIVE,
            ema_decay=BELOW_ONE,
            trigger_threshold=FINITE,
            max_passes=Range("a number from 1 to 4", lambda passes: 1 <= passes <= 4),
            lean=NON_NEGATIVE,
            plain_steps=_STEPS,
            min_steps=_STEPS,
            sam_probability=FRACTION,
        )

    @property
    def uses_lean(self) -> bool:
        """Whether a lagged perturbation replaces the gates and the caches."""
        return RULES[self.rule].supports_lean and self.sharpness_gate and self.lean > 0

    def get_cache_lifetime(self, task_index: int, num_tasks: int | None) -> int:
        """Return k_t, the number of steps from an anchor until its direction expires.

        Args:
            task_index: The task, counted from 0.
            num_tasks: The number of tasks, or None to assume `ASSUMED_NUM_TASKS`.
        """
        if not RULES[self.rule].has_schedule:
            return self.reuse_interval
        num_tasks = num_tasks or ASSUMED_NUM_TASKS
        return self.reuse_interval + int(self.reuse_growth * min(task_index, num_tasks) // num_tasks)
