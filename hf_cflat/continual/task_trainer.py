"""The trainer of one task, which minimizes a method's loss on the method's training images."""

import math
import time
from collections.abc import Iterator
from contextlib import ExitStack
from typing import Any, NamedTuple

import torch
from accelerate.utils import broadcast, extract_model_from_parallel, gather_object
from torch import Tensor, nn
from torch.utils.data import DataLoader
from transformers import PrinterCallback, ProgressCallback, TrainerCallback, TrainingArguments

from hf_cflat.continual.compilation import compile_model
from hf_cflat.continual.config import ContinualConfig
from hf_cflat.continual.sharding import create_sharded_copy
from hf_cflat.continual.training_batches import TrainingBatches, TrainingLoader
from hf_cflat.continual.view_loader import ViewLoader
from hf_cflat.data import LabeledImages, StepSampler
from hf_cflat.distributed import propagate_rank_errors
from hf_cflat.methods import Batch, Method
from hf_cflat.models.transformers_logging import suppress_transformers_logging
from hf_cflat.patching import apply_patches, is_library_instance, patch_attributes
from hf_cflat.trainer import CFlatTurboTrainer
from hf_cflat.trainer.events import handle_events
from hf_cflat.trainer.trainer import Weighting
from hf_cflat.vit import get_embedding_patches

MILESTONE_DECAY = 0.1


class Timing(NamedTuple):
    """The duration of a task's training since it began or resumed.

    Args:
        samples: The number of images that all ranks have trained on.
        seconds: The time for that, without the final checkpoint.
    """

    samples: int
    seconds: float


class TaskTrainer(CFlatTurboTrainer):
    """Trains `method.model` on one task. It always ends with a checkpoint, so a later interruption loses no training.

    Args:
        method: The method, after `begin_task`.
        images: The training images.
        loader: Loads them.
        args: A copy of the settings for this task, which the trainer modifies.
        step_size: The maximum number of images in a step, over all ranks.
        num_tasks: The number of tasks, if it is known.
        callbacks: Passed to `Trainer`.
    """

    args: ContinualConfig
    train_dataset: TrainingBatches

    def __init__(
        self,
        method: Method,
        images: LabeledImages,
        loader: ViewLoader,
        args: ContinualConfig,
        step_size: int,
        num_tasks: int | None,
        callbacks: list[TrainerCallback],
    ) -> None:
        assert args.data_seed is not None
        self.method = method
        self.samples_seen = 0
        self.save_seconds = 60 * args.save_minutes
        self.sampler = StepSampler(
            len(images),
            args.data_seed,
            step_size,
            args.train_batch_size,
            args.process_index,
            args.world_size,
            drop_last=args.dataloader_drop_last,
            needs_pairs=method.model.has_batch_norm(),
        )
        args.gradient_accumulation_steps = self.sampler.micro_batch_count
        # The method's loss applies the smoothing. For its own, the parent would need a transformers model.
        with patch_attributes(args, label_smoothing_factor=0):
            super().__init__(
                method.model,
                args,
                train_dataset=TrainingBatches(images, self.sampler, loader, method.model.preprocessing, args),
                callbacks=callbacks,
                task_index=method.task.index,
                num_tasks=num_tasks,
            )
        for display_callback in (ProgressCallback, PrinterCallback):
            self.remove_callback(display_callback)

    def learn(self, checkpoint: str | None) -> Timing:
        """Train the method's model, and leave it an unwrapped module that is equal on all ranks.

        Args:
            checkpoint: The checkpoint directory to resume from, if any.
        """
        model = self.method.model
        start_time = self._last_step_time = time.perf_counter()
        with ExitStack() as stack:
            if self.is_fsdp_enabled:
                self.model = stack.enter_context(create_sharded_copy(model, self.accelerator.state.fsdp_plugin))
            if self.accelerator.state.dynamo_plugin.backend != "NO":
                stack.enter_context(compile_model(self.model, self.accelerator.state.dynamo_plugin))
            is_fast_path_allowed = self.args.vit_fast_path and not self._is_model_wrapped()
            if is_fast_path_allowed and model.backbone.transformer and self.args.device.type != "cpu":
                stack.enter_context(apply_patches(get_embedding_patches(model)))
            stack.enter_context(handle_events(self, on_step_end=self._record_step_time))
            self.train(checkpoint)
        # Accelerate's autocast wrapper is bound to this model, so a teacher copied from it would run the student.
        extract_model_from_parallel(model, keep_fp32_wrapper=False)
        # Each rank's last batch has updated its BatchNorm statistics, and the first rank's are the ones saved.
        broadcast(list(model.buffers()))
        return Timing(sum(gather_object([self.samples_seen])), self._last_step_time - start_time)

    def _record_step_time(self) -> None:
        self._last_step_time = time.perf_counter()

    # Checkpoints

    def set_initial_training_values(self, args: TrainingArguments, dataloader: DataLoader) -> Any:
        """See `Trainer.set_initial_training_values`. Hides the warning about intervals that `_begin_training` sets."""
        if self._resumed_checkpoint is not None:
            self._preparation_contexts.enter_context(suppress_transformers_logging())
        return super().set_initial_training_values(args, dataloader)

    def _begin_training(self) -> None:
        # A resumed run may save and log at other intervals, but the parent restores the checkpoint's.
        self.state.compute_steps(self.args, self.state.max_steps)
        super()._begin_training()

    def _is_checkpoint_due(self) -> bool:
        return self.state.global_step >= self.state.max_steps or super()._is_checkpoint_due()

    def _needs_optimizer_state(self) -> bool:
        return self.state.global_step < self.state.max_steps

    # Batches

    def get_train_dataloader(self) -> DataLoader:
        """See `Trainer.get_train_dataloader`."""
        return TrainingLoader(self.train_dataset)

    def get_batch_samples(self, epoch_iterator: Iterator, num_batches: int, device: torch.device) -> tuple[list, Any]:
        """See `Trainer.get_batch_samples`. An image that one rank cannot read raises `InputError` on all ranks."""
        with propagate_rank_errors():
            return super().get_batch_samples(epoch_iterator, num_batches, device)

    def _prepare_micro_batch(self, inputs: Batch) -> Batch:
        self.samples_seen += inputs["count"]
        return self._precompute_batch(inputs)

    @torch.no_grad()
    def _precompute_batch(self, batch: Batch) -> Batch:
        with self.accelerator.autocast():
            shared = self.method.model.precompute_batch_features(batch["pixel_values"])
            return {**self.method.prepare_batch({**batch, "shared": shared}), "count": batch["count"]}

    def _overlap_with_pass(self) -> None:
        self.train_dataset.prefetch()

    def _compute_micro_batch_weights(self, micro_batches: list[Batch], step_item_count: Any) -> list[Weighting]:
        if self.args.world_size > 1:
            return super()._compute_micro_batch_weights(micro_batches, step_item_count)
        total_count = sum(batch["count"] for batch in micro_batches)
        return [(None, batch["count"] / total_count) for batch in micro_batches]

    def _has_static_loss(self) -> bool:
        return is_library_instance(self.method)

    def _count_items(self, batch: Batch) -> Tensor:
        return torch.full((), batch["count"], device=self.args.device)

    def compute_loss(self, model: nn.Module, inputs: Batch, *args: Any, **kwargs: Any) -> Tensor:
        """Return the method's mean loss.

        Args:
            model: The wrapped model.
            inputs: One prepared micro-batch.
            *args: Ignored.
            **kwargs: Ignored.
        """
        with self.accelerator.autocast():  # Accelerate adds none under FSDP2.
            output = model(inputs["pixel_values"], inputs["shared"])
        return self.method.loss(output, inputs)

    # The optimizer

    def create_optimizer(self, model: nn.Module | None = None) -> torch.optim.Optimizer:
        """See `Trainer.create_optimizer`. The heads get `head_learning_rate`."""
        args = self.args
        decayed_names = set(self.get_decay_parameter_names(self.model))
        groups: dict[tuple[float | None, float], list[nn.Parameter]] = {}
        for name, weight in self.model.named_parameters():
            if weight.requires_grad:
                is_head = name.partition(".")[0].endswith("head")
                learning_rate = args.head_learning_rate if is_head else args.learning_rate
                weight_decay = args.weight_decay if args.decay_all_weights or name in decayed_names else 0.0
                groups.setdefault((learning_rate, weight_decay), []).append(weight)
        parameter_groups = [
            {"params": weights, "lr": learning_rate, "weight_decay": weight_decay}
            for (learning_rate, weight_decay), weights in groups.items()
        ]
        optimizer_class, options = self.get_optimizer_cls_and_kwargs(args, self.model)
        if args.coupled_weight_decay and optimizer_class is torch.optim.AdamW:
            optimizer_class = torch.optim.Adam
        self.optimizer_cls_and_kwargs = (optimizer_class, {**options, "params": parameter_groups})
        return super().create_optimizer(model)

    def create_scheduler(self, num_training_steps: int, optimizer: torch.optim.Optimizer | None = None) -> Any:
        """See `Trainer.create_scheduler`. Adds `schedule_by_epoch` and `lr_milestones`."""
        args = self.args
        if num_training_steps == 1:
            args.warmup_steps = 0  # A warm-up starts at a learning rate of 0, so the only step would train nothing.
        if not (args.schedule_by_epoch or args.lr_milestones):
            return super().create_scheduler(num_training_steps, optimizer)
        steps_per_epoch = self.sampler.steps_per_epoch
        steps_per_interval = steps_per_epoch if args.schedule_by_epoch else 1
        interval_count = math.ceil(num_training_steps / steps_per_interval)
        warmup_step_count = args.get_warmup_steps(interval_count) * steps_per_interval
        base_scheduler: Any = super().create_scheduler(interval_count, optimizer)
        get_base_multiplier = base_scheduler.lr_lambdas[0]

        def get_multiplier(step: int) -> float:
            milestone_count = sum(milestone <= step // steps_per_epoch for milestone in args.lr_milestones or ())
            # A warm-up rises with every step, or its first epoch would have a learning rate of 0.
            interval = step / steps_per_interval if step < warmup_step_count else step // steps_per_interval
            return get_base_multiplier(interval) * MILESTONE_DECAY**milestone_count

        self.lr_scheduler = torch.optim.lr_scheduler.LambdaLR(base_scheduler.optimizer, get_multiplier)
        return self.lr_scheduler

    def log(self, logs: dict[str, float], start_time: float | None = None) -> None:
        """See `CFlatTurboTrainer.log`. Adds the key `task`."""
        logs["task"] = self.task_index
        super().log(logs, start_time)
