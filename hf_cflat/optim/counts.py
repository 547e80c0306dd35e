"""Counters of a rule's steps and passes."""

from dataclasses import astuple, dataclass
from typing import Self


@dataclass(frozen=True)
class StepCounts:
    """A rule's steps, by kind. A step that is neither an anchor nor a shortcut used the plain gradient.

    Args:
        steps: Optimizer steps.
        passes: Forward and backward passes.
        anchors: Steps that computed g_s or g_f exactly.
        shortcuts: Steps that used cached directions only, or the offset of `lean` or msam.
        flatness_steps: Steps that added the flatness gradient.
    """

    steps: int = 0
    passes: int = 0
    anchors: int = 0
    shortcuts: int = 0
    flatness_steps: int = 0

    def __add__(self, other: Self) -> Self:
        return type(self)(*(a + b for a, b in zip(astuple(self), astuple(other), strict=True)))

    def __sub__(self, other: Self) -> Self:
        return type(self)(*(a - b for a, b in zip(astuple(self), astuple(other), strict=True)))

    def rates(self) -> dict[str, float]:
        """Return the counts per step, or an empty dict before the first step."""
        triggered = self.anchors + self.shortcuts
        totals = {
            "passes_per_step": self.passes,
            "trigger_rate": triggered,
            "flatness_rate": self.flatness_steps,
            "anchor_share": self.anchors,
            "shortcut_share": self.shortcuts,
            "plain_share": self.steps - triggered,
        }
        return {name: total / self.steps for name, total in totals.items()} if self.steps else {}
