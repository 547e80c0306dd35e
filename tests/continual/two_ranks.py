"""The job that test_ranks.py runs on two ranks. Each rank saves its final weights and rule state for each case."""

import os
import signal
import sys
from functools import partial
from pathlib import Path
from unittest.mock import patch

import pytest
import torch
from accelerate.state import AcceleratorState, DistributedType, PartialState
from safetensors.torch import save_file
from torch._dynamo.utils import counters as dynamo_counters
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

from hf_cflat import (
    CFlatTurboConfig,
    CFlatTurboTrainer,
    ContinualConfig,
    ContinualLearner,
    InputError,
    Interrupted,
    RegressionError,
    SaveError,
)
from hf_cflat.continual.inference import Inference
from hf_cflat.data import LabeledImages
from hf_cflat.methods import METHODS
from hf_cflat.optim import RULES, NonFiniteGradient, RuleConfig, UpdateRule
from hf_cflat.optim.vectors import gather_full_tensor, is_sharded
from tests import tiny


class MeanLossTrainer(CFlatTurboTrainer):
    """The common kind of subclass, which returns a mean and ignores the count."""

    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        output = model(**inputs)
        return (output.loss, output) if return_outputs else output.loss


class LossSpikeTrainer(CFlatTurboTrainer):
    """The loss spikes in two steps, on the second rank only."""

    def compute_loss(self, *args, **kwargs):
        loss = super().compute_loss(*args, **kwargs)
        return self.apply_spike(loss) if self.args.process_index == 1 and self.state.global_step in (4, 7) else loss

    def apply_spike(self, loss):
        return loss * 50


class InfiniteLossTrainer(LossSpikeTrainer):
    def apply_spike(self, loss):
        return loss + torch.inf


RULE_SETTINGS = {"trigger_threshold": -1, "plain_steps": 0, "max_passes": 4}
TRAINER_CASES = {
    **{rule: {"rule": rule} for rule in RULES},
    "lean": {"lean": 2.5},
    "timm": {"family": "timm_vit"},
    "mean_loss": {"trainer_class": MeanLossTrainer},
}
# SGD, since Adam's normalization amplifies the rounding of small gradients.
LEARNER_SETTINGS = {"optim": "sgd", "learning_rate": 0.02, "num_tasks": 2, "memory_size": 15}
LEARNER_CASES = {
    **{method: {"method": method, **tiny.get_small_method_options(method)} for method in METHODS},
    "resnet": {"family": "resnet", "method": "memo"},
    "lora": {"lora_rank": 2},
}
for name in LEARNER_CASES.keys() - {"icarl"}:  # Its run is the reference of the resumed ones, which need two epochs.
    LEARNER_CASES[name]["num_train_epochs"] = 1
# SimpleCIL trains nothing. The other three shard the same model as `icarl`, and use a part of its or `lwf`'s loss.
FSDP_CASES = [name for name in LEARNER_CASES if name not in ("simplecil", "finetune", "replay", "wa")]
# Dropout, BatchNorm and L2P's prompt vote depend on the split into micro-batches.
MICRO_BATCH_DEPENDENT_CASES = ("ease", "ranpac", "aper", "fecam", "l2p", "resnet")


def make_trainer(
    output_directory,
    batch_size,
    accumulation=1,
    trainer_class=CFlatTurboTrainer,
    family="vit",
    callbacks=None,
    **settings,
):
    """Return a trainer on 40 images, so that steps of 16 end each epoch with 8."""
    defaults = {
        "optim": "sgd",
        "optim_args": "momentum=0.5",
        "learning_rate": 0.05,
        "save_strategy": "no",
        "use_cpu": True,
        "disable_tqdm": True,
        "per_device_train_batch_size": batch_size,
        "gradient_accumulation_steps": accumulation,
    }
    args = CFlatTurboConfig(str(output_directory), **defaults | RULE_SETTINGS | settings)
    return trainer_class(tiny.make_network(family), args, train_dataset=tiny.make_examples(40), callbacks=callbacks)


def make_learner(output_directory, models_directory, batch_size, family="dinov2", callbacks=(), **settings):
    required = {
        "output_dir": str(output_directory),
        "model_name_or_path": str(Path(models_directory, family)),
        "per_device_train_batch_size": batch_size,
    }
    config = ContinualConfig(**tiny.SHORT_RUN_SETTINGS | LEARNER_SETTINGS | required | settings)
    return ContinualLearner(config, callbacks)


def make_dataset():
    """Return 33 training and 15 test images per task, so that two ranks get unequal shares."""
    return tiny.make_color_dataset(train=11)


def gather_state(model, rule=None):
    state = model.state_dict() | (rule.state_dict() if rule else {})
    return {name: gather_full_tensor(tensor).clone() for name, tensor in state.items()}


def run_backward(model, batch):
    loss = model(**batch).loss
    loss.backward()
    return loss


def run_plain_loop(rule_name, mesh=None):
    """Return the final state. With a mesh, the weights are sharded and each rank takes half of every batch."""
    model, examples = tiny.make_network(), tiny.make_examples(48)
    if mesh:
        for module in (*model.vit.layers, model):
            fully_shard(module, mesh=mesh)
        examples = examples[torch.distributed.get_rank() :: 2]
    config = RuleConfig(rule_name, **RULE_SETTINGS)
    optimizer = torch.optim.SGD(model.parameters(), 0.05, momentum=0.5 if rule_name == "msam" else 0)
    rule = UpdateRule(model, config, total_steps=6, optimizer=optimizer)
    for step, rows in enumerate(torch.arange(len(examples)).chunk(6)):
        batch = torch.utils.data.default_collate([examples[row] for row in rows])
        with torch.no_grad():
            model(**batch)  # An evaluation leaves the root module gathered.
        rule.backward(partial(run_backward, model, batch))
        optimizer.step()
        if step == 2:
            assert all(is_sharded(tensor) == bool(mesh) for vector in rule.space.buffers.values() for tensor in vector)
            saved_state = {name: gather_full_tensor(tensor) for name, tensor in rule.state_dict().items()}
            rule = UpdateRule(model, config, total_steps=6, optimizer=optimizer)
            rule.load_state_dict(saved_state)
    return gather_state(model, rule)


def enable_fsdp_on_cpu():
    """Accelerate enables FSDP for accelerators only, although all of it runs over gloo."""
    upstream_init = AcceleratorState.__init__

    def init(self, *args, fsdp_plugin=None, **kwargs):
        upstream_init(self, *args, fsdp_plugin=fsdp_plugin, **kwargs)
        if fsdp_plugin:
            self.distributed_type = PartialState().distributed_type = DistributedType.FSDP
            self.fsdp_plugin = fsdp_plugin
            if self.mixed_precision != "no":
                fsdp_plugin.set_mixed_precision(self.mixed_precision)

    return patch.object(AcceleratorState, "__init__", init)


def average_by_summing():
    """In torch 2.8, gloo's reduce-scatter sums when FSDP asks it to average. NCCL averages."""
    reduce_scatter, operations = torch.distributed.reduce_scatter_tensor, torch.distributed.ReduceOp

    def reduce_scatter_tensor(output, input, op=operations.SUM, **kwargs):
        if op == operations.AVG:
            input, op = input / torch.distributed.get_world_size(), operations.SUM
        return reduce_scatter(output, input, op=op, **kwargs)

    return patch.object(torch.distributed, "reduce_scatter_tensor", reduce_scatter_tensor)


def use_one_gloo_worker():
    """Avoid a double free in torch 2.14, where gloo's two workers assign the last collective's name without a lock.

    Only a name of over 15 characters is on the heap, such as the ALLGATHER_COALESCED that gathers a DTensor.
    """
    backend_class = torch.distributed.ProcessGroupGloo
    upstream_init = backend_class.__init__

    def init(self, store, rank, size, timeout, **kwargs):
        options = backend_class._Options()
        options._devices, options._threads, options._timeout = [backend_class.create_default_device()], 1, timeout
        upstream_init(self, store, rank, size, options)

    return patch.object(backend_class, "__init__", init)


def save_unless_sharded_model(content, path, save=torch.save):
    if "fsdp.bin" in str(path):
        raise OSError("No space left on device")
    save(content, path)


class Job:
    def __init__(self, directory, models_directory):
        self.directory = directory
        self.models_directory = models_directory
        self.rank = PartialState(cpu=True).process_index
        self.dataset = make_dataset()

    def save_state(self, name, state):
        save_file(state, self.directory / f"{name}-{self.rank}")

    def signal_second_rank(self, step):
        return [tiny.SignalCallback(signal.SIGTERM, step)] if self.rank == 1 else []

    def run_learner(self, name, batch_size=4, **settings):
        learner = make_learner(self.directory / name, self.models_directory, batch_size, **settings)
        learner.train(self.dataset)
        return learner

    def resume_learner(self, name, expected_step, **settings):
        recorder = tiny.StartStepRecorder()
        learner = self.run_learner(name, callbacks=[recorder], **settings)
        assert recorder.steps[0] == expected_step
        return learner

    def interrupt_and_resume(self, name, signal_step=3, **settings):
        with pytest.raises(Interrupted):
            self.run_learner(name, callbacks=self.signal_second_rank(signal_step), **settings)
        return self.resume_learner(name, 3, **settings)

    def run_ddp_trainers(self):
        output_directory = self.directory / "trainer"
        for name, settings in TRAINER_CASES.items():
            trainer = make_trainer(output_directory, 4, 2, **settings)
            trainer.evaluate(tiny.make_examples(8))  # The upstream Trainer would now train without DDP.
            trainer.train()
            self.save_state(f"trainer-{name}", gather_state(trainer.model, trainer.rule))

        trainer = make_trainer(output_directory, 8, 1, LossSpikeTrainer, trigger_threshold=2, logging_steps=1)
        trainer.train()
        triggered = torch.tensor([log["trigger_rate"] for log in trainer.state.log_history[:-1]])
        self.save_state("spike", gather_state(trainer.model, trainer.rule) | {"triggered": triggered})

        trainer = make_trainer(output_directory, 4, 2, InfiniteLossTrainer, lr_scheduler_type="constant")
        with pytest.raises(NonFiniteGradient):
            trainer.train()
        self.save_state("infinite", gather_state(trainer.model, trainer.rule))

    def run_ddp_learners(self):
        for name, settings in LEARNER_CASES.items():
            self.save_state(f"learner-{name}", gather_state(self.run_learner(name, **settings).model))
        self.resume_learner("one-to-two", 3, batch_size=8)
        with pytest.raises(Interrupted):
            self.run_learner("two-to-one", callbacks=self.signal_second_rank(13))
        self.interrupt_and_resume("two-to-two", signal_step=13)
        # Only the second rank's clock says that a save is due.
        with pytest.raises(KeyboardInterrupt):
            self.run_learner("clock", callbacks=[tiny.InterruptCallback(1)], save_minutes=1e-9 if self.rank else 1000)
        assert (self.directory / "clock/training/task-0/checkpoint-1").is_dir()

    def run_maintenance(self):
        """Extend a foreign classifier, edit it, and fail an update, all on both ranks."""
        data, output_directory = make_dataset(), self.directory / "maintained"
        learner = ContinualLearner.from_pretrained(Path(self.models_directory, "vit"), use_cpu=True, disable_tqdm=True)
        learner.learn(tiny.filter_by_labels(data, [0, 1]), output_dir=output_directory, reference_dataset=data)
        learner.edit(output_directory, remove=["LABEL_0"], rename={"red": "crimson"})
        checks = tiny.filter_by_labels(data, [0])["test"].remove_columns("kind").add_column("label", ["crimson"] * 5)
        with pytest.raises(RegressionError):
            new_data = tiny.filter_by_labels(tiny.make_color_dataset(train=40), [0])
            learner.learn(new_data, regression_dataset=checks, max_accuracy_drop=0)
        self.save_state("maintained", gather_state(learner.model))

    def run_faults_on_second_rank(self):
        """Each of them raises on both ranks, and the run then resumes after the first task's 10 steps."""
        classify_batch, batch_counts = Inference._classify_batch, []

        def classify_after_signal(*args, **kwargs):
            batch_counts.append(1)
            if self.rank == 1:
                signal.raise_signal(signal.SIGTERM)
            return classify_batch(*args, **kwargs)

        for owner, name in [(LabeledImages, "preprocess"), (Inference, "_classify_batch")]:
            load_batch = None if self.rank == 1 else getattr(owner, name)
            error = InputError("Cannot read 7.png.")
            with (
                patch.object(owner, name, autospec=True, side_effect=load_batch or error),
                pytest.raises(InputError, match=r"^Cannot read 7\.png\.$"),
            ):
                self.run_learner("faults")
        with patch.object(Inference, "_classify_batch", classify_after_signal), pytest.raises(Interrupted):
            self.run_learner("faults", per_device_eval_batch_size=2)
        assert len(batch_counts) == 1
        self.resume_learner("faults", 10)

    def run_with_unshared_directories(self):
        with (
            patch("hf_cflat.continual.run_directory.SHARED_DISK_TIMEOUT_SECONDS", 0.2),
            pytest.raises(InputError, match="The machines do not share"),
        ):
            self.run_learner(f"unshared-{self.rank}")

    def run_sharded_loops(self):
        mesh = init_device_mesh("cpu", (2,))
        for rule in RULES:
            self.save_state(f"sharded-{rule}", run_plain_loop(rule, mesh))

    def run_fsdp_trainer(self):
        with pytest.raises(Interrupted):
            make_trainer(self.directory / "fsdp", 4, 2, fsdp=True, callbacks=self.signal_second_rank(4)).train()
        recorder = tiny.StartStepRecorder()
        trainer = make_trainer(self.directory / "fsdp", 4, 2, fsdp=True, callbacks=[recorder])
        trainer.train(resume_from_checkpoint=True)
        assert recorder.steps == [4] and all(map(is_sharded, trainer.rule.space.buffers["g_vs"]))
        self.save_state("fsdp-trainer", gather_state(trainer.model, trainer.rule))

    def run_fsdp_learners(self):
        for name in FSDP_CASES:
            learner = self.interrupt_and_resume(f"fsdp-{name}", fsdp=True, **LEARNER_CASES[name])
            self.save_state(f"fsdp-learner-{name}", gather_state(learner.model))

        graph_count = dynamo_counters["stats"]["unique_graphs"]
        self.interrupt_and_resume("fsdp-compiled", fsdp=True, torch_compile_backend="eager")
        assert dynamo_counters["stats"]["unique_graphs"] > graph_count

        # The signal comes in the first task's last step, whose checkpoint has no optimizer state.
        settings = {"bf16": True, "gradient_accumulation_steps": 2, "activation_checkpointing": True}
        settings |= {"optim": "adamw_torch_fused", "learning_rate": 1e-3, "num_train_epochs": 1}
        self.interrupt_and_resume("fsdp-mixed", fsdp=True, **settings)

        with patch("torch.save", save_unless_sharded_model), pytest.raises(SaveError, match="No space"):
            self.run_learner("fsdp-full-disk", fsdp=True, save_steps=1)


if __name__ == "__main__":
    with tiny.disable_fsync_and_forced_gc(), use_one_gloo_worker():
        job = Job(Path(sys.argv[1]), sys.argv[2])
        job.run_ddp_trainers()
        job.run_ddp_learners()
        job.run_maintenance()
        job.run_faults_on_second_rank()
        job.run_with_unshared_directories()
        with average_by_summing(), enable_fsdp_on_cpu():
            job.run_sharded_loops()
            job.run_fsdp_trainer()
            job.run_fsdp_learners()
    torch.distributed.barrier()
    os._exit(0)  # Device meshes keep gloo's threads alive, and those can abort the interpreter's shutdown.
