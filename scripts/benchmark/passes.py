"""Inside a step: a pass against the machine's peak, and what a rule adds to its passes in time and in memory."""

import statistics
from collections.abc import Callable, Iterator
from functools import partial
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import cross_entropy
from torch.utils.flop_counter import FlopCounterMode

from hf_cflat import ContinualConfig
from hf_cflat.models import Classifier
from hf_cflat.optim import RULES, RuleConfig, StepCounts, UpdateRule
from hf_cflat.patching import patch_attributes
from hf_cflat.vit import use_fast_linears
from scripts.benchmark.timing import format_ratio, measure_seconds
from scripts.benchmark.workload import Row, Workload, load_first_task

HEADER = ["Workload", "Metric", "Value"]
_MATRIX_SIZES = {"cpu": 2048, "cuda": 8192}
_SMALL_BATCH_SIZE = 2
_WARMUP_PASS_COUNT = 3  # Until the heap has stopped growing.
# With these, every rule takes its costliest kind of step from the start.
_ALWAYS_TRIGGERED: dict[str, Any] = {
    "trigger_threshold": -1e9,
    "sam_probability": 1.0,
    "max_passes": 4,
    "plain_steps": 0,
}

RunPass = Callable[[], Tensor]


def measure_passes(workload: Workload) -> Iterator[Row]:
    """Yield a row for each metric.

    Args:
        workload: The model and the batch size. With `torch_compile`, a compiled pass is measured too.
    """
    with workload.create_config() as args:
        task, model = load_first_task(args)
        rows = range(args.train_batch_size)
        pixel_values = torch.cat(task.train.preprocess(rows, model.preprocessing)).to(args.device)
        labels = torch.from_numpy(task.train.labels[rows]).to(args.device)
        run_pass = partial(_run_pass, model.train(), args, pixel_values, labels)
        run_small_pass = partial(_run_pass, model, args, pixel_values[:_SMALL_BATCH_SIZE], labels[:_SMALL_BATCH_SIZE])

        with patch_attributes(model.backbone, transformer=None):
            upstream_flops = _count_flops(run_small_pass)
        own_flops = _count_flops(run_small_pass)
        if args.use_cpu:
            model.backbone.tune_for_cpu()

        def measure_utilization() -> tuple[list[float], str]:
            pass_seconds, peaks = _time_pass_and_peak(model, run_pass, args, workload.turn_count)
            own, upstream = (
                format_ratio([flops * args.train_batch_size / _SMALL_BATCH_SIZE / peak for peak in peaks], pass_seconds)
                for flops in (own_flops, upstream_flops)
            )
            return pass_seconds, f"{own}; by the upstream network's operations {upstream}"

        pass_seconds, utilization = measure_utilization()
        yield [workload.name, "a pass's fraction of the peak", utilization]
        transformer = model.backbone.transformer
        if args.torch_compile and transformer:
            with patch_attributes(transformer, compiled_forward_block=torch.compile(transformer.layout.forward_block)):
                yield [workload.name, "the same with torch_compile", measure_utilization()[1]]

        median_seconds = statistics.median(pass_seconds)
        overheads = [f"{rule} {_time_vector_operations(model, rule) / median_seconds:.1%}" for rule in RULES]
        yield [workload.name, "vector operations in each rule's costliest step", ", ".join(overheads)]

        weight_bytes = sum(weight.nbytes for weight in model.parameters() if weight.requires_grad)
        peak_bytes = {rule: _measure_peak_bytes(model, rule, run_small_pass) for rule in ("none", "turbo", "cflat")}
        copies = [f"{rule} {(peak_bytes[rule] - peak_bytes['none']) / weight_bytes:.1f}" for rule in ("turbo", "cflat")]
        yield [workload.name, f"extra memory at batch {_SMALL_BATCH_SIZE}, in trainable weights", ", ".join(copies)]


def _run_pass(model: Classifier, args: ContinualConfig, pixel_values: Tensor, labels: Tensor) -> Tensor:
    with torch.autocast(args.device.type, torch.bfloat16, enabled=bool(args.bf16)):
        logits = model(pixel_values).logits
    loss = cross_entropy(logits, labels)
    loss.backward()
    return loss


def _count_flops(run_pass: RunPass) -> int:
    # PyTorch counts no operation of a CPU's fused attention.
    with FlopCounterMode(display=False) as counter, sdpa_kernel(SDPBackend.MATH):
        run_pass()
    return counter.get_total_flops()


def _time_pass_and_peak(
    model: Classifier, run_pass: RunPass, args: ContinualConfig, turn_count: int
) -> tuple[list[float], list[float]]:
    """Return, for each turn, a pass's seconds and the FLOP/s of one large matrix product."""
    size, dtype = _MATRIX_SIZES.get(args.device.type, 4096), torch.bfloat16 if args.bf16 else torch.float32
    matrix = torch.randn(size, size, dtype=dtype, device=args.device)
    layer = nn.Linear(size, size, bias=False, dtype=dtype, device=args.device).requires_grad_(False)
    use_fast_linears(layer)
    pass_seconds, peaks = [], []
    for _ in range(_WARMUP_PASS_COUNT + turn_count):
        model.zero_grad()
        pass_seconds.append(measure_seconds(run_pass))
        peaks.append(2 * size**3 / min(measure_seconds(lambda: layer(matrix)) for _ in range(5)))
    return pass_seconds[_WARMUP_PASS_COUNT:], peaks[_WARMUP_PASS_COUNT:]


def _time_vector_operations(model: Classifier, rule_name: str) -> float:
    """Return a rule's own seconds per pass in its costliest kind of step. The passes replay the current gradient."""
    gradients = {weight: weight.grad for weight in model.parameters() if weight.grad is not None}
    replay_seconds: list[float] = []

    def replay_gradients() -> None:
        for weight, gradient in gradients.items():
            weight.grad = gradient * (1 + len(replay_seconds) % 3)

    def run_pass() -> Tensor:
        replay_seconds.append(measure_seconds(replay_gradients))
        return torch.zeros((), device=next(iter(gradients)).device)

    rule = UpdateRule(model, RuleConfig(rule_name, reuse_interval=2, **_ALWAYS_TRIGGERED))
    seconds_by_step_kind: dict[StepCounts, list[float]] = {}
    for step_index in range(10):
        model.zero_grad()  # Untimed, since the upstream step does it too.
        counts_before = rule.counts
        step_seconds = measure_seconds(lambda: rule.backward(run_pass))
        counts = rule.counts - counts_before
        if step_index > 0:  # The first step allocates the buffers.
            own_seconds = step_seconds - sum(replay_seconds[-counts.passes :])
            seconds_by_step_kind.setdefault(counts, []).append(own_seconds / counts.passes)
    for weight, gradient in gradients.items():
        weight.grad = gradient
    return max(map(statistics.median, seconds_by_step_kind.values()))


def _measure_peak_bytes(model: Classifier, rule_name: str, run_pass: RunPass) -> int:
    """Return the peak tensor memory on the model's device during a rule's first two steps."""
    model.zero_grad()
    with torch.profiler.profile(profile_memory=True) as profile:
        rule = UpdateRule(model, RuleConfig(rule_name, **_ALWAYS_TRIGGERED))
        for _ in range(2):
            rule.backward(run_pass)
    device_type = next(model.parameters()).device.type.upper()
    allocations = sorted(
        (event.start_ns(), event.nbytes())
        for event in profile.profiler.kineto_results.events()
        if event.name() == "[memory]" and event.device_type().name == device_type
    )
    return max(accumulate(size for _, size in allocations))
