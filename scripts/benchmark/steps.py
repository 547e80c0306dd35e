"""Training throughput in one task: the upstream Trainer, infty's C-Flat, and our rules through each interface.

A participant is `upstream`, or INTERFACE:VARIANT. The interfaces `learner`, `trainer` and `loop` take a rule, at its
default settings. The variants of `infty` are `cflat`, `plus` (its gated strategy) and `fp32` (`cflat` in fp32).
The variant `eager` is Turbo without `cuda_graphs`. `learner:compiled` and `upstream:compiled` set `torch_compile`.
"""

import math
import statistics
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader
from transformers import Trainer, TrainerCallback, TrainingArguments

from hf_cflat import CFlatTurboConfig, CFlatTurboTrainer, ContinualConfig, ContinualLearner
from hf_cflat.continual.hardware import get_cores_per_rank
from hf_cflat.optim import RuleConfig, UpdateRule
from hf_cflat.optim.passes import Passes
from scripts.benchmark.baseline import load_baseline
from scripts.benchmark.timing import Result, RoundRobinTimer, format_ratio, run_interleaved
from scripts.benchmark.workload import FAILURE_PREFIX, Row, Workload

HEADER = ["Workload", "Participant", "Passes", "Images/s", "× upstream", "Learner Turbo's speed-up"]
UPSTREAM = "upstream"
REFERENCE = "learner:turbo"
WARMUP_STEP_COUNT = RuleConfig.plain_steps + 1
"""The untimed steps, which load the kernels and allocate the buffers. The last is Turbo's first anchor."""

_SHARED_ARGUMENTS = ("output_dir", "per_device_train_batch_size", "use_cpu", "bf16", "disable_tqdm", "save_strategy")
_VARIANT_SETTINGS: dict[str, dict[str, object]] = {
    "eager": {"cuda_graphs": False},
    "compiled": {"torch_compile": True},
    "damped_lda": {"method": "damped_lda"},
}
_CONSTANT_COST_VARIANTS = (UPSTREAM, "none", "sam", "gam", "cflat", "fp32")
_CFLAT_PASS_COUNT = 4

Batch = dict[str, Tensor]
ComputeLoss = Callable[[], Tensor]
ComputeGradient = Callable[[ComputeLoss], object]


class _TimingFinished(Exception):
    """Ends training after the last turn, and so skips the saving and the evaluation that would follow."""


class _StepTimer(TrainerCallback):
    """Divides the steps after the warm-up into turns, and counts their forward passes."""

    def __init__(self, timer: RoundRobinTimer, steps_per_turn: int, turn_count: int) -> None:
        self.timer = timer
        self.steps_per_turn = steps_per_turn
        self.timed_step_count = steps_per_turn * turn_count
        self.pass_count = 0
        self._step_count = -WARMUP_STEP_COUNT

    def on_step_end(self, *args: object, **kwargs: object) -> None:
        self._step_count += 1
        if self._step_count >= 0 and self._step_count % self.steps_per_turn == 0:
            self.timer.wait_for_turn(self.steps_per_turn)
        if self._step_count == self.timed_step_count:
            raise _TimingFinished

    def count_calls(self, run_pass: Callable) -> Callable:
        """Return `run_pass`, counting its calls in the timed steps. A model hook would disable the fast paths."""

        def run_counted_pass(*args: object, **kwargs: object) -> object:
            self.pass_count += self._step_count >= 0
            return run_pass(*args, **kwargs)

        return run_counted_pass


def measure_steps(workload: Workload, names: Sequence[str]) -> Iterator[Row]:
    """Yield a row for the reference and for each other participant.

    Args:
        workload: The model, the data and the number of turns.
        names: The participants.
    """
    participants = {name: partial(_run_participant, name, workload) for name in (REFERENCE, *names)}
    results = run_interleaved(participants, workload.turn_count, workload.timeout)
    for name, result in results.items():
        if result.error:
            yield [workload.name, name, FAILURE_PREFIX + result.error]
            continue
        yield [
            workload.name,
            name,
            f"{result.return_value:.2f}",
            f"{workload.settings['per_device_train_batch_size'] / statistics.mean(result.seconds):.1f}",
            _format_speedup(result, results.get(UPSTREAM)),
            _format_speedup(results[REFERENCE], result),
        ]


def _format_speedup(result: Result, baseline: Result | None) -> str:
    if baseline is None or baseline is result or baseline.error or result.error:
        return ""
    return format_ratio(baseline.seconds, result.seconds)


def _get_variant_settings(variant: str) -> dict[str, Any]:
    return _VARIANT_SETTINGS.get(variant, {"rule": variant})


def _run_participant(name: str, workload: Workload, timer: RoundRobinTimer) -> float:
    """Train until the last turn has ended, and return the passes per timed step."""
    interface, variant = name.partition(":")[0], name.rpartition(":")[2]
    overrides: dict[str, object] = {"method": workload.settings.get("method", "finetune"), "num_tasks": 1}
    if variant == "fp32":
        overrides["bf16"] = False
    if interface == "learner":
        overrides |= _get_variant_settings(variant) | {"dataloader_drop_last": True}
    with workload.create_config(**overrides) as config:
        # On a CPU, one step a turn measures a constant cost. On an accelerator, each turn ends with a synchronization,
        # so all participants need turns of about equal duration.
        steps_per_turn = math.ceil(workload.steps_per_turn / (_CFLAT_PASS_COUNT if variant == "cflat" else 1))
        if config.use_cpu and variant in _CONSTANT_COST_VARIANTS:
            steps_per_turn = 1
        step_timer = _StepTimer(timer, steps_per_turn, workload.turn_count)
        config.max_steps = WARMUP_STEP_COUNT + step_timer.timed_step_count
        owner, method_name = (Trainer, "training_step") if interface == UPSTREAM else (Passes, "_run_pass")
        with (
            suppress(_TimingFinished),
            patch.object(owner, method_name, step_timer.count_calls(getattr(owner, method_name))),
        ):
            if interface == "learner":
                ContinualLearner(config, [step_timer]).train()
            else:
                _train_upstream_model(interface, variant, config, step_timer)
    return step_timer.pass_count / step_timer.timed_step_count


def _train_upstream_model(interface: str, variant: str, config: ContinualConfig, step_timer: _StepTimer) -> None:
    """Train the unmodified transformers model, on the learner's images and in its precision."""
    create_args: Callable = partial(TrainingArguments, torch_compile=variant == "compiled")
    if interface == "trainer":
        create_args = partial(CFlatTurboConfig, **_get_variant_settings(variant))
    args = create_args(
        num_train_epochs=1,
        remove_unused_columns=False,
        dataloader_num_workers=0 if config.use_cpu else get_cores_per_rank() - 1,
        **{name: getattr(config, name) for name in _SHARED_ARGUMENTS},
    )
    args._n_gpu = config.n_gpu
    with load_baseline(config) as (model, images):
        if interface in (UPSTREAM, "trainer"):
            trainer_class = Trainer if interface == UPSTREAM else CFlatTurboTrainer
            trainer_class(model, args, train_dataset=images, callbacks=[step_timer]).train()
            return
        loader = DataLoader(
            images,
            args.train_batch_size,
            shuffle=True,
            num_workers=args.dataloader_num_workers,
            pin_memory=args.device.type == "cuda",
        )
        optimizer_class, options = Trainer.get_optimizer_cls_and_kwargs(args)
        weights = [weight for weight in model.parameters() if weight.requires_grad]
        optimizer = optimizer_class(weights, weight_decay=args.weight_decay, **options)
        compute_gradient = _GRADIENT_FACTORIES[interface](model, optimizer, variant)
        if interface == "infty":
            model.forward = step_timer.count_calls(model.forward)
        _run_plain_loop(model, args, loader, optimizer, compute_gradient, step_timer)


def _run_plain_loop(
    model: nn.Module,
    args: TrainingArguments,
    loader: DataLoader,
    optimizer: torch.optim.Optimizer,
    compute_gradient: ComputeGradient,
    step_timer: _StepTimer,
) -> None:
    def compute_loss(batch: Batch) -> Tensor:
        with torch.autocast(args.device.type, torch.bfloat16, enabled=args.bf16):
            return model(**batch).loss

    model.train()
    for batch in loader:
        inputs = {name: tensor.to(args.device, non_blocking=True) for name, tensor in batch.items()}
        compute_gradient(partial(compute_loss, inputs))
        nn.utils.clip_grad_norm_(model.parameters(), args.max_grad_norm)
        optimizer.step()
        step_timer.on_step_end()


def _create_infty_gradient(model: nn.Module, optimizer: torch.optim.Optimizer, variant: str) -> ComputeGradient:
    from infty.optim import C_Flat  # Imported here, so that the other participants run without the package.

    config = RuleConfig()
    settings = {"rho": config.rho, "lamb": config.flatness_weight, "strategy": "plus" if variant == "plus" else "basic"}
    cflat = C_Flat(optimizer.param_groups[0]["params"], optimizer, model, settings)
    cflat.grad_norm_rho = config.rho

    def compute_gradient(compute_loss: ComputeLoss) -> None:
        cflat.set_closure(lambda: (None, [compute_loss()]))
        cflat.step(delay=True)

    return compute_gradient


def _create_rule_gradient(model: nn.Module, optimizer: torch.optim.Optimizer, variant: str) -> ComputeGradient:
    rule = UpdateRule(model, RuleConfig(variant))

    def run_pass(compute_loss: ComputeLoss) -> Tensor:
        loss = compute_loss()
        loss.backward()
        return loss

    return lambda compute_loss: rule.backward(partial(run_pass, compute_loss))


_GRADIENT_FACTORIES = {"infty": _create_infty_gradient, "loop": _create_rule_gradient}
