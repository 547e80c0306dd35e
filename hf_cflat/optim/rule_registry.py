"""Every rule is the C-Flat Turbo step with some components disabled. This table says which."""

from dataclasses import dataclass
from typing import Literal

GateKind = Literal["never", "always", "bernoulli", "trend", "annealed_trend", "energy"]


@dataclass(frozen=True)
class RuleSpec:
    """The components of the Turbo step that a rule uses.

    Args:
        sharpness_gate: Decides, from ‖g‖², whether a step goes beyond g.
        flatness_gate: Decides, from ‖g_0‖², whether a step adds λ·g_f.
        has_caches: Whether shortcuts replace passes between anchors.
        has_schedule: Whether cached directions expire later in later tasks.
        has_budget: Whether `max_passes` and `min_steps` apply.
        supports_lean: Whether `lean`, if set, replaces the gates and the caches.
        starts_from_sharpness: Whether the direction starts from g_s, and not from g.
        uses_momentum: Whether the first pass is perturbed along the optimizer's first moment.
    """

    sharpness_gate: GateKind = "always"
    flatness_gate: GateKind = "always"
    has_caches: bool = False
    has_schedule: bool = False
    has_budget: bool = False
    supports_lean: bool = False
    starts_from_sharpness: bool = True
    uses_momentum: bool = False


RULES = {
    "none": RuleSpec("never", "never"),
    "sam": RuleSpec(flatness_gate="never"),
    "looksam": RuleSpec(flatness_gate="never", has_caches=True),
    "sssam": RuleSpec("bernoulli", "never"),
    "aesam": RuleSpec("annealed_trend", "never"),
    "msam": RuleSpec("never", "never", uses_momentum=True),
    "gam": RuleSpec(starts_from_sharpness=False),
    "cflat": RuleSpec(),
    "cflat_plus": RuleSpec("energy"),
    "turbo": RuleSpec("trend", "trend", has_caches=True, has_schedule=True, has_budget=True, supports_lean=True),
}
