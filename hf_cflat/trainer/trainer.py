"""The trainer that supplies an update rule with gradients, through Accelerate."""

import math
import random
from collections.abc import Callable, Iterator
from contextlib import ExitStack, nullcontext
from pathlib import Path
from typing import Any

import numpy as np
import torch
from accelerate.utils import broadcast, find_batch_size
from accelerate.utils.memory import clear_device_cache
from torch import Tensor, nn
from torch.utils.data import DataLoader
from transformers import Trainer, TrainingArguments
from transformers.trainer_utils import TrainOutput

from hf_cflat import compat
from hf_cflat.distributed import has_process_group
from hf_cflat.formats.migrations import match_weight_names
from hf_cflat.optim import NonFiniteGradient, StepCounts, UpdateRule, check_trainable_weights
from hf_cflat.optim.vectors import gather_full_tensor, scale
from hf_cflat.patching import find_image_classifier, has_custom_modules, patch_attributes
from hf_cflat.serialization import RULE_STATE_NAME, read_tensors, write_tensors
from hf_cflat.trainer.config import get_rule_config, validate_fsdp_plugin, validate_supported_arguments
from hf_cflat.trainer.cuda_graphs import MIN_STEP_COUNT, PassGraphs
from hf_cflat.trainer.events import handle_events
from hf_cflat.trainer.observers import get_observers
from hf_cflat.trainer.pushing import PushingTrainer
from hf_cflat.vit import ViTFastPath

IGNORED_LABEL = -100

Batch = dict[str, Any]
Weighting = tuple[Tensor | int | None, Tensor | float]
"""A micro-batch's `num_items_in_batch`, and the weight of the resulting loss."""


class CFlatTurboTrainer(PushingTrainer):
    """A `Trainer` whose steps follow an update rule that seeks flat minima.

    Args:
        model: The model to train. Its trainable weights must be in fp32.
        args: A `CFlatTurboConfig`. Plain `TrainingArguments` select Turbo with its defaults.
        *trainer_args: Passed to `Trainer`.
        task_index: The task that this trainer learns, counted from 0. Turbo's caches last longer in later tasks.
        num_tasks: The number of tasks, if it is known.
        **trainer_kwargs: Passed to `Trainer`.

    Attributes:
        rule: The update rule, from the start of training on.
        graphs: The CUDA graphs of the latest call of `train`, if its passes could be captured.
        run_dir: The directory in which observers keep files that must outlast the checkpoints.
    """

    rule: UpdateRule
    graphs: PassGraphs | None = None

    def __init__(
        self,
        model: nn.Module | None = None,
        args: TrainingArguments | None = None,
        *trainer_args: Any,
        task_index: int = 0,
        num_tasks: int | None = None,
        **trainer_kwargs: Any,
    ) -> None:
        if args is not None:
            validate_supported_arguments(args)
        if model is not None:
            check_trainable_weights(model)
        super().__init__(model, args, *trainer_args, **trainer_kwargs)
        if self.is_fsdp_enabled:
            validate_fsdp_plugin(self.args, self.accelerator.state.fsdp_plugin)
        self.task_index = task_index
        self.num_tasks = num_tasks
        self.run_dir = Path(str(self.args.output_dir))
        self._micro_batches: list[Batch] = []
        self._logged_counts = StepCounts()
        self._parameter_count = 0
        self._has_overflowed = False
        self._preparation_contexts = ExitStack()
        """Active while the parent wraps the model and loads the checkpoint, until `on_train_begin`."""

    def train(self, *args: Any, **kwargs: Any) -> TrainOutput:
        """See `ResumableTrainer.train`."""
        compat.reset_accelerate_preparation(self.model)
        self.model_wrapped = self.model
        events = {"on_train_begin": self._begin_training, "on_optimizer_step": self._report_skipped_step}
        # The filter reads every loss from the device. Without a scaler, the rule raises on one that is not finite.
        filters_losses = self.args.logging_nan_inf_filter and self.accelerator.scaler is not None
        try:
            with (
                self._preparation_contexts,
                handle_events(self, True, **events),
                patch_attributes(self.args, logging_nan_inf_filter=filters_losses),
            ):
                return super().train(*args, **kwargs)
        finally:
            if self.graphs:
                self.graphs.close()

    def set_initial_training_values(self, args: TrainingArguments, dataloader: DataLoader) -> Any:
        """See `Trainer.set_initial_training_values`, the last public call before the model is wrapped."""
        if self.is_fsdp_enabled:
            self._preparation_contexts.enter_context(compat.hide_image_embeddings(self.model))
        if self._resumed_checkpoint is not None:
            self._preparation_contexts.enter_context(compat.remove_cpu_device_index(self.args))
        return super().set_initial_training_values(args, dataloader)

    def _begin_training(self) -> None:
        """Create the rule. Not earlier, since FSDP2 replaces the parameter objects."""
        self._preparation_contexts.close()
        self.rule = UpdateRule(
            self.model,
            get_rule_config(self.args),
            task_index=self.task_index,
            num_tasks=self.num_tasks,
            total_steps=self.state.max_steps,
            seed=self.args.seed,
            broadcast_fn=broadcast if self.args.world_size > 1 else None,
            optimizer=self.optimizer,
        )
        if self._resumed_checkpoint is not None:
            rule_state = read_tensors(Path(self._resumed_checkpoint, RULE_STATE_NAME))
            self.rule.load_state_dict(match_weight_names(rule_state, self.model.state_dict().keys()))
        self._logged_counts = self.rule.counts
        self._fast_path = ViTFastPath(self.model, self.args.bf16) if self._can_use_fast_path() else None
        self.graphs = PassGraphs(self.model) if self._can_capture_passes() else None
        if hasattr(self.model, "num_parameters"):
            self._parameter_count = self.model.num_parameters(exclude_embeddings=True)
        for observer in get_observers(self):
            observer.begin(self, self._resumed_checkpoint)

    def _can_use_fast_path(self) -> bool:
        """Return whether the loss reads the logits alone. The rule `none` stays bit-equal to the upstream step."""
        if not getattr(self.args, "vit_fast_path", True) or self.rule.config.rule == "none":
            return False
        return self._has_stock_loss() and not self._is_model_wrapped()

    def _can_capture_passes(self) -> bool:
        """Return whether a pass runs on one GPU, and only code that is known to do the same in every step."""
        args = self.args
        is_long_enough = self.state.max_steps - self.state.global_step >= MIN_STEP_COUNT
        if not (getattr(args, "cuda_graphs", True) and args.device.type == "cuda" and is_long_enough):
            return False
        # Recomputation reads the generator's state, which a capture forbids. An observer keeps gradients across passes.
        uses_recomputation = compat.uses_recomputation(args, self.model)
        if has_process_group() or self._is_model_wrapped() or uses_recomputation or get_observers(self):
            return False
        is_on_device = all(
            weight.device == torch.device("cuda", torch.cuda.current_device()) for weight in self.model.parameters()
        )
        return is_on_device and self._has_static_loss() and not has_custom_modules(list(self.model.modules()))

    def _has_static_loss(self) -> bool:
        """Return whether the loss is an image classifier's own. Other models have inputs of many shapes."""
        return find_image_classifier(self.model) is not None and self._has_stock_loss()

    def _has_stock_loss(self) -> bool:
        return not self.compute_loss_func and getattr(self.compute_loss, "__func__", None) is Trainer.compute_loss

    def _is_model_wrapped(self) -> bool:
        """Return whether FSDP, `DataParallel` or the compiler runs the model's forward."""
        return self.is_fsdp_enabled or self.args.n_gpu > 1 or self.accelerator.state.dynamo_plugin.backend != "NO"

    # The step

    def get_batch_samples(self, epoch_iterator: Iterator, num_batches: int, device: torch.device) -> tuple[list, Any]:
        """See `Trainer.get_batch_samples`. It discards the micro-batches of a step that was aborted."""
        self._micro_batches = []
        return super().get_batch_samples(epoch_iterator, num_batches, device)

    def training_step(self, model: nn.Module, inputs: Batch, num_items_in_batch: Tensor | int | None = None) -> Tensor:
        """Collect the micro-batches of an optimizer step, and run all its passes with the last one.

        A perturbation is not linear in the gradient, so only this equals one large batch.

        Args:
            model: The wrapped model.
            inputs: One micro-batch.
            num_items_in_batch: The label count of the optimizer step, if the loss takes one.

        Returns:
            The step's loss for its last micro-batch, and zero for the others.
        """
        self._micro_batches.append(self._prepare_micro_batch(inputs))
        if not self.accelerator.sync_gradients:
            return torch.zeros((), device=self.args.device)
        micro_batches, self._micro_batches = self._micro_batches, []
        if self.graphs:
            self.graphs.set_training_mode()
        else:
            model.train()
        if callable(getattr(self.optimizer, "train", None)):
            self.optimizer.train()  # type: ignore[union-attr]

        if self.args.torch_empty_cache_steps and self.state.global_step % self.args.torch_empty_cache_steps == 0:
            clear_device_cache()

        with self._fast_path.apply(micro_batches[0]) if self._fast_path else nullcontext():
            return self._run_rule(self._make_pass_closure(model, micro_batches, num_items_in_batch))

    def _prepare_micro_batch(self, inputs: Batch) -> Batch:
        """Called once for each micro-batch, however many passes follow."""
        return self._prepare_inputs(inputs)

    def _run_rule(self, run_pass: Callable[[], Tensor]) -> Tensor:
        for observer in get_observers(self):
            observer.before_step(self, run_pass)
        scaler = self.accelerator.scaler
        if scaler is None:
            return self.rule.backward(run_pass)
        try:
            return self.rule.backward(run_pass, scaler.get_scale())
        except NonFiniteGradient:
            # Routine under fp16. An infinite gradient makes the scaler skip this update and lower its scale.
            self._has_overflowed = True
            for weight in self.rule.weights.values():
                weight.grad = torch.full_like(weight, math.inf)
            return torch.full((), math.nan, device=self.args.device)

    def _report_skipped_step(self) -> None:
        """Keep the learning rate schedule from advancing when the weights have not."""
        if self._has_overflowed:
            compat.mark_step_skipped(self.optimizer)
            self._has_overflowed = False

    def _make_pass_closure(
        self, model: nn.Module, micro_batches: list[Batch], step_item_count: Tensor | int | None
    ) -> Callable[[], Tensor]:
        """Return a function that runs forward and backward on all micro-batches, and reduces the gradients once."""
        weighting = self._compute_micro_batch_weights(micro_batches, step_item_count)
        # With this setting on, compute_loss assumes that the count spans all ranks. A micro-batch's count does not.
        count_spans_ranks = compat.is_loss_scaled_for_accumulation(self) and self.args.average_tokens_across_devices
        # The rule restores torch's RNG for every pass. Some models also draw masks from these two generators.
        python_state, numpy_state = random.getstate(), np.random.get_state()

        def accumulate_gradients(weighted_batches: list[tuple[Batch, Weighting]]) -> Tensor:
            total_loss = torch.zeros((), device=self.args.device)
            for batch, (item_count, weight) in weighted_batches:
                with nullcontext() if batch is weighted_batches[-1][0] else self.accelerator.no_sync(model):
                    with (
                        patch_attributes(self.args, average_tokens_across_devices=count_spans_ranks),
                        self.compute_loss_context_manager(),
                    ):
                        # A copy, since compute_loss may pop the labels.
                        loss: Any = self.compute_loss(model, dict(batch), num_items_in_batch=item_count)
                    loss = loss.mean() * weight
                    # The other ranks see only the gradient, so a non-finite loss must make that non-finite too.
                    self.accelerator.backward(loss * torch.where(loss.isfinite(), 1.0, math.nan))
                total_loss += loss.detach()
            return total_loss

        def run_pass() -> Tensor:
            random.setstate(python_state)
            np.random.set_state(numpy_state)
            inputs = [(dict(batch), weights) for batch, weights in zip(micro_batches, weighting, strict=True)]
            loss = self.graphs.run(accumulate_gradients, inputs) if self.graphs else accumulate_gradients(inputs)
            self._overlap_with_pass()
            return loss

        return run_pass

    def _overlap_with_pass(self) -> None:
        """Called after a pass has been launched, and before the rule waits for its result."""

    def _compute_micro_batch_weights(
        self, micro_batches: list[Batch], step_item_count: Tensor | int | None
    ) -> list[Weighting]:
        """Return each micro-batch's `num_items_in_batch`, and the weight of the resulting loss.

        Some models divide by the count that they are given, and some (ResNet) ignore it. Given the micro-batch's own
        count, both kinds return its mean, which is then weighted by its share of the step's items.
        """
        if compat.is_loss_scaled_for_accumulation(self):
            return [(step_item_count, 1.0)] * len(micro_batches)
        counts = torch.stack([self._count_items(batch) for batch in micro_batches])
        mean_count_per_rank = self.accelerator.reduce(counts.sum().float(), "mean")
        weights = counts / mean_count_per_rank.clamp(min=torch.finfo().tiny)
        if step_item_count is None or (self.args.n_gpu > 1 and self.compute_loss_func is None):
            return [(None, weight) for weight in weights]
        return list(zip(counts.clamp(min=1), weights, strict=True))

    def _count_items(self, batch: Batch) -> Tensor:
        labels = batch.get("shift_labels", batch.get("labels"))
        if isinstance(labels, Tensor):
            is_shifted = self._loss_shifts_labels and "shift_labels" not in batch
            return (labels[..., 1:] if is_shifted else labels).ne(IGNORED_LABEL).sum()
        tensors = [value for value in batch.values() if isinstance(value, Tensor) and value.ndim]
        return torch.tensor(find_batch_size(tensors) if tensors else 1, device=self.args.device)

    # The rule has already computed the direction's norm, so clipping and logging reuse it.

    def _clip_grad_norm(self, model: nn.Module) -> Any:
        norm = self.rule.direction_norm
        if self.accelerator.scaler is not None or norm is None:
            return super()._clip_grad_norm(model)
        if norm > self.args.max_grad_norm:
            gradient = [weight.grad for weight in self.rule.weights.values() if weight.grad is not None]
            # In fp32 and with the same epsilon as torch's clip_grad_norm_.
            scale(gradient, float(np.reciprocal(np.float32(norm) + 1e-6) * self.args.max_grad_norm))
        return norm

    def _get_grad_norm(self, model: nn.Module, grad_norm: Any = None) -> Any:
        if grad_norm is None and self.accelerator.scaler is None:
            grad_norm = self.rule.direction_norm
        return super()._get_grad_norm(model, grad_norm)

    # Logs

    def floating_point_ops(self, inputs: Batch) -> int:
        """See `Trainer.floating_point_ops`, which recounts the model's parameters for every batch."""
        main_input = inputs.get(getattr(self.model, "main_input_name", "input_ids"))
        return 6 * main_input.numel() * self._parameter_count if isinstance(main_input, Tensor) else 0

    def log(self, logs: dict[str, float], start_time: float | None = None) -> None:
        """Add the rule's rates: since the previous log during training, and over all steps at the end.

        Args:
            logs: The metrics to log.
            start_time: The start of training.
        """
        if self.is_in_train and "train_loss" in logs:
            logs.update(self.rule.counts.rates())
        elif self.is_in_train and "loss" in logs:
            logs.update((self.rule.counts - self._logged_counts).rates())
            self._logged_counts = self.rule.counts
        super().log(logs, start_time)

    # Checkpoints

    def _save_additional_state(self, checkpoint: Path) -> None:
        if self.args.save_only_model:
            return
        state = self.gather_rule_state()
        if self.args.should_save:
            write_tensors(checkpoint / RULE_STATE_NAME, state)
            for observer in get_observers(self):
                observer.save(checkpoint)

    def gather_rule_state(self) -> dict[str, Tensor]:
        """Return the rule's unsharded state on the CPU of the ranks that save. Every rank must call this."""
        unsharded = ((name, gather_full_tensor(tensor)) for name, tensor in self.rule.state_dict().items())
        return {name: tensor.cpu() for name, tensor in unsharded if self.args.should_save}
