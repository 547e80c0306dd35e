"""The step of C-Flat (Bian et al., NeurIPS 2024) and C-Flat Turbo (CVPR 2026), of which every rule is a special case.

g   = ∇L(θ)
g_s = ∇L(θ + ρ·unit(g))                    or the shortcut  g   + β·‖g‖·unit(g_vs)
θ_p = θ + ρ·unit(g_s − g)
g_0 = ∇L(θ_p)
g_f = ∇L(θ_p + ρ·unit(g_0)) − g_0          or the shortcut  g_0 + β·‖g_0‖·unit(g_vf)
direction = g_s + λ·g_f

With `lean`, Turbo takes one pass in place of all this: see lagged_perturbation.py. So does msam: see
momentum_perturbation.py.
"""

from collections.abc import Callable, Mapping
from contextlib import nullcontext
from dataclasses import asdict

import torch
from torch import Tensor, nn

from hf_cflat.errors import InputError
from hf_cflat.optim.cache import DirectionCache
from hf_cflat.optim.config import RuleConfig
from hf_cflat.optim.counts import StepCounts
from hf_cflat.optim.gates import Gate, build_gate
from hf_cflat.optim.lagged_perturbation import LaggedPerturbation
from hf_cflat.optim.momentum_perturbation import MomentumPerturbation
from hf_cflat.optim.passes import BufferBackup, Passes, check_trainable_weights
from hf_cflat.optim.rule_registry import RULES
from hf_cflat.optim.vectors import Vector, VectorSpace, add, combine, copy, divide_by_norm, load_tensor


class UpdateRule:
    """Turns a batch into a direction in `.grad`, which any optimizer can then take. Build one for each task.

    All passes of a step share one dropout mask, and buffers such as BatchNorm's statistics change in the first only.
    With a `GradScaler`, scale the loss in the closure and give `backward` the `grad_scale`. Under FSDP2, build the rule
    after `fully_shard`.

    Args:
        model: The module whose trainable weights the rule acts on.
        config: The rule and its settings. The default is Turbo.
        task_index: The task, counted from 0. Turbo's cached directions expire later in later tasks.
        num_tasks: The number of tasks, if it is known.
        total_steps: The length of this task, over which aesam lowers its threshold, and turbo spends `max_passes`
            and decays its `lean`, and which it compares with `min_steps`.
        seed: The seed of sssam.
        broadcast_fn: With several ranks, a function that gives every rank the first rank's value of a scalar.
        optimizer: The optimizer whose first moment msam follows. Without it, msam keeps a moving average of its
            directions, with the decay `ema_decay`. Other rules ignore it.
    """

    def __init__(
        self,
        model: nn.Module,
        config: RuleConfig | None = None,
        *,
        task_index: int = 0,
        num_tasks: int | None = None,
        total_steps: int | None = None,
        seed: int = 0,
        broadcast_fn: Callable[[Tensor], Tensor] | None = None,
        optimizer: torch.optim.Optimizer | None = None,
    ) -> None:
        self.model = model
        self.config = config = config or RuleConfig()
        self.spec = spec = RULES[config.rule]
        self.sharpness_gate = build_gate(spec.sharpness_gate, config.sharpness_gate, config, seed, total_steps)
        self.flatness_gate = build_gate(spec.flatness_gate, config.flatness_gate, config, seed, total_steps)
        self._cache_lifetime = config.get_cache_lifetime(task_index, num_tasks) if spec.has_caches else 1
        self._total_steps = total_steps or 0
        self.is_below_min_steps = spec.has_budget and config.sharpness_gate and 0 < self._total_steps < config.min_steps
        """Whether `min_steps` makes every step of the task a plain one."""
        self._uses_lean = config.uses_lean and not self.is_below_min_steps
        if self._uses_lean and not total_steps:
            raise InputError("lean decays over the task, so it needs the task's length. Give total_steps.")
        self._broadcast_fn = broadcast_fn
        self._optimizer = optimizer
        self._reshard_functions: list = [m.reshard for m in model.modules() if hasattr(m, "reshard")]
        self._buffers = BufferBackup(model.modules())
        # One overflowing forward pass would corrupt these.
        self._running_statistics = BufferBackup(m for m in model.modules() if getattr(m, "track_running_stats", False))
        self._reshard()
        self._collect_weights()
        self.counts = StepCounts()
        self.direction_norm: float | None = None
        """The norm of what the latest step left in `.grad`."""

    def _reshard(self) -> None:
        """After a forward with no backward, FSDP2 keeps gathered copies, which miss any change to the shards."""
        for reshard in self._reshard_functions:
            reshard()

    def _collect_weights(self) -> None:
        """Find the trainable weights, and start with empty caches."""
        check_trainable_weights(self.model)
        self._was_trainable = [(weight, weight.requires_grad) for weight in self.model.parameters()]
        self.weights = {name: weight for name, weight in self.model.named_parameters() if weight.requires_grad}
        if not self.weights:
            raise InputError("The model has no trainable weights. Set requires_grad on those that should learn.")
        self.space = VectorSpace(list(self.weights.values()), self._broadcast_fn)
        lifetime = self._cache_lifetime
        self.sharpness_cache = DirectionCache(self.space, "g_vs", lifetime if self.config.sharpness_cache else 1)
        self.flatness_cache = DirectionCache(self.space, "g_vf", lifetime if self.config.flatness_cache else 1)
        self.lean = (
            LaggedPerturbation(self.space, self.config.lean * self.config.rho, self._total_steps)
            if self._uses_lean
            else None
        )
        self._perturbation: LaggedPerturbation | MomentumPerturbation | None = self.lean
        """Offsets the weights in the first pass, which is then the only one."""
        if self.spec.uses_momentum:
            self._perturbation = MomentumPerturbation(
                self.space, self.config.rho, self._optimizer, self.config.ema_decay
            )

    @torch.no_grad()
    def backward(self, closure: Callable[[], Tensor], grad_scale: float = 1.0) -> Tensor:
        """Replace `.grad` with this batch's direction, and return the first pass's loss. The weights stay as they are.

        Args:
            closure: Computes the batch's loss, calls `backward` on it and returns it. It runs one to four times.
            grad_scale: The factor by which a `GradScaler` has multiplied the loss. The direction carries it too.

        Raises:
            NonFiniteGradient: The weights, BatchNorm's statistics, the gates and every usable cached direction are
                as they were.
        """
        self._reshard()
        if any(weight.requires_grad != trainable for weight, trainable in self._was_trainable):
            self.model.zero_grad()
            self._collect_weights()
        saved_statistics = [
            (component, dict(component.statistics)) for component in self._get_stateful_components().values()
        ]
        self._running_statistics.save()
        step = self.counts.steps
        is_plain_step = self.is_below_min_steps or step < self.config.plain_steps
        perturbation = self._perturbation
        has_offset = perturbation is not None and perturbation.is_active(step) and not is_plain_step
        try:
            with perturbation.apply_offset(step) if perturbation and has_offset else nullcontext():
                passes = Passes(self._buffers, self.space, closure)
            # The gate observes no plain step, so the first step after them is its first observation, and an anchor.
            is_gated = not (perturbation or is_plain_step)
            is_triggered = is_gated and self._should_trigger(self.sharpness_gate, passes.norm / grad_scale)
            if is_triggered and self._is_within_budget():
                self.counts += self._compute_direction(passes, grad_scale)
            else:
                self.direction_norm = passes.norm
                self.counts += StepCounts(steps=1, passes=1, shortcuts=int(has_offset))
        except BaseException:
            # An anchor overwrites only an expired direction, so restoring its expiry rolls it back.
            for component, statistics in saved_statistics:
                component.statistics = statistics
            self._running_statistics.restore()
            raise
        if perturbation:
            perturbation.update_offset(passes.get_gradient(), passes.norm, grad_scale)
        return passes.loss

    def _is_within_budget(self) -> bool:
        """Return whether this step's extra passes fit `max_passes`. A task's first anchor is always allowed."""
        step = self.counts.steps
        if not (self.spec.has_budget and self.config.sharpness_gate and self.counts.anchors):
            return True
        max_extra_passes = 1 + sum(not cache.is_valid(step) for cache in (self.sharpness_cache, self.flatness_cache))
        return self.counts.passes - step + max_extra_passes <= (self.config.max_passes - 1) * max(
            self._total_steps, step + 1
        )

    def _compute_direction(self, passes: Passes, grad_scale: float) -> StepCounts:
        """Work in `.grad`. No variable may reference a gradient while the next pass allocates another."""
        is_anchor, adds_flatness = not self.sharpness_cache.is_valid(self.counts.steps), False
        is_unperturbed = self.flatness_gate is None and not is_anchor
        with nullcontext() if is_unperturbed else passes.preserve_model_state():
            if self.flatness_gate is None:
                self.direction_norm = self._compute_sharpness_gradient(passes) or self.space.norm(passes.get_gradient())
            else:
                direction, g_0_norm = self._compute_proxy_gradient(passes)
                adds_flatness = self._should_trigger(self.flatness_gate, g_0_norm / grad_scale)
                if adds_flatness:
                    is_anchor |= not self.flatness_cache.is_valid(self.counts.steps)
                    self._add_flatness_gradient(passes, direction, g_0_norm)
                else:
                    copy(passes.get_gradient(), direction)
                self.direction_norm = self.space.norm(passes.get_gradient())
        return StepCounts(1, passes.count, int(is_anchor), int(not is_anchor), int(adds_flatness))

    def _compute_sharpness_gradient(self, passes: Passes) -> float | None:
        """Turn `.grad` from g into g_s. Returns its norm, if a pass has measured that."""
        cache, step = self.sharpness_cache, self.counts.steps
        if cache.is_valid(step):
            add(passes.get_gradient(), cache.direction, self._get_shortcut_norm(passes.norm))
            return None
        cache.begin_anchor(passes.get_gradient(), passes.norm)
        norm = passes.perturb_and_backward(divide_by_norm(self.config.rho, passes.norm))
        cache.end_anchor(passes.get_gradient(), step)
        return norm

    def _compute_proxy_gradient(self, passes: Passes) -> tuple[Vector, float]:
        """Turn `.grad` from g into g_0. Returns the direction so far, and ‖g_0‖."""
        direction = self.space.store("direction", passes.get_gradient())
        self._compute_sharpness_gradient(passes)
        add(passes.get_gradient(), direction, -1)  # g_s − g
        if self.spec.starts_from_sharpness:
            add(direction, passes.get_gradient(), 1)
        return direction, passes.perturb_and_backward(
            divide_by_norm(self.config.rho, self.space.norm(passes.get_gradient())), from_origin=True
        )

    def _add_flatness_gradient(self, passes: Passes, direction: Vector, g_0_norm: float) -> None:
        """Turn `.grad` from g_0 into direction + λ·g_f."""
        cache, step, weight = self.flatness_cache, self.counts.steps, self.config.flatness_weight
        if cache.is_valid(step):
            add(direction, cache.direction, weight * self._get_shortcut_norm(g_0_norm))
        else:
            add(direction, passes.get_gradient(), -weight)
            cache.begin_anchor(passes.get_gradient(), g_0_norm)
            passes.perturb_and_backward(divide_by_norm(self.config.rho, g_0_norm))
            cache.end_anchor(passes.get_gradient(), step)  # g_f ⊥ g_0 = (g_f + g_0) ⊥ g_0
        gradient = passes.get_gradient()
        combine(gradient, direction, gradient, weight)

    def _get_shortcut_norm(self, norm: float) -> float:
        return self.config.reuse_scale * norm

    def _should_trigger(self, gate: Gate | None, norm: float) -> bool:
        return gate is not None and gate.should_trigger(norm**2, self.counts.steps)

    def _get_stateful_components(self) -> dict[str, Gate | DirectionCache]:
        names = ("sharpness_gate", "flatness_gate", "sharpness_cache", "flatness_cache")
        return {name: getattr(self, name) for name in names if getattr(self, name) is not None}

    def state_dict(self) -> dict[str, Tensor]:
        """Return the counters (int64), the gates' statistics (float64) and the cached directions, by weight name.

        The directions are sharded like the weights.
        """
        state = self._get_scalar_state()
        for cache in (self.sharpness_cache, self.flatness_cache):
            if cache.statistics["expires_at"]:
                state |= self._get_named_tensors(cache.name)
        perturbation = self._perturbation
        if perturbation and perturbation.name in self.space.buffers and perturbation.is_active(self.counts.steps):
            state |= self._get_named_tensors(perturbation.name)
        return state

    @torch.no_grad()
    def load_state_dict(self, state: Mapping[str, Tensor]) -> None:
        """Restore the state of a rule with the same settings, on the same model.

        Args:
            state: The result of `state_dict`. Its directions may be sharded or unsharded.
        """
        directions: dict[str, Tensor] = {}
        if self._perturbation:
            self.space.buffers.pop(self._perturbation.name, None)
        for source in (self.sharpness_cache, self.flatness_cache, self._perturbation):
            if source and any(name.startswith(f"{source.name}.") for name in state):
                directions |= self._get_named_tensors(source.name)
        expected = self._get_scalar_state() | directions
        for name in sorted(expected.keys() | state.keys()):
            if name not in state or name not in expected or state[name].shape != expected[name].shape:
                raise InputError(
                    f"The saved state does not fit rule={self.config.rule!r} on this model: they differ at {name}. "
                    "Use the model and the rule that it was saved with."
                )
        for name, tensor in directions.items():
            load_tensor(tensor, state[name])
        for owner, component in self._get_stateful_components().items():
            component.statistics = {name: state[f"{owner}.{name}"].item() for name in component.statistics}
        self.counts = StepCounts(**{name: int(state[f"counts.{name}"]) for name in asdict(self.counts)})

    def _get_scalar_state(self) -> dict[str, Tensor]:
        scalars = {f"counts.{name}": count for name, count in asdict(self.counts).items()}
        for owner, component in self._get_stateful_components().items():
            scalars |= {f"{owner}.{name}": value for name, value in component.statistics.items()}
        return {
            name: torch.tensor(value, dtype=torch.int64 if isinstance(value, int) else torch.float64)
            for name, value in scalars.items()
        }

    def _get_named_tensors(self, buffer: str) -> dict[str, Tensor]:
        tensors = self.space.get_buffer(buffer)
        return {f"{buffer}.{name}": tensor for name, tensor in zip(self.weights, tensors, strict=True)}
