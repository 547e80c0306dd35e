"""The job that test_ranks.py runs as the only rank of an NCCL group, under DDP or FSDP2."""

import os
import signal
import sys
from pathlib import Path

import pytest
import torch
from accelerate import Accelerator
from safetensors.torch import save_file
from torch.nn.parallel import DistributedDataParallel
from transformers import TrainerCallback

from hf_cflat import Interrupted
from hf_cflat.optim.vectors import is_sharded
from tests import tiny
from tests.continual.two_ranks import gather_state, make_dataset, make_learner, make_trainer

# Every step triggers, so rounding cannot change a gate's decision.
SETTINGS = {"use_cpu": False, "trigger_threshold": -99}


class ShardingRecorder(TrainerCallback):
    def on_train_begin(self, args, state, control, model, **kwargs):
        self.is_sharded = any(map(is_sharded, model.parameters()))


def run_trainer(directory, uses_fsdp):
    with pytest.raises(Interrupted):
        make_trainer(
            directory / "trainer", 8, 2, callbacks=[tiny.SignalCallback(signal.SIGTERM, 4)], **SETTINGS
        ).train()
    recorder = tiny.StartStepRecorder()
    trainer = make_trainer(directory / "trainer", 8, 2, callbacks=[recorder], **SETTINGS)
    trainer.train(resume_from_checkpoint=True)
    assert recorder.steps == [4]
    assert "nccl" in torch.distributed.get_backend()
    assert isinstance(trainer.model_wrapped, DistributedDataParallel) != uses_fsdp
    assert all(is_sharded(tensor) == uses_fsdp and tensor.is_cuda for tensor in trainer.rule.space.buffers["g_vs"])
    assert trainer.rule.counts.anchors > 0 and trainer.rule.counts.shortcuts > 0
    save_file(
        {name: tensor.cpu() for name, tensor in gather_state(trainer.model).items()}, directory / "trainer-weights"
    )


def run_learner(output_directory, models_directory, uses_fsdp, **settings):
    settings |= SETTINGS
    with pytest.raises(Interrupted):
        callbacks = [tiny.SignalCallback(signal.SIGTERM, 3)]
        make_learner(output_directory, models_directory, 8, callbacks=callbacks, **settings).train(make_dataset())
    recorder, sharding = tiny.StartStepRecorder(), ShardingRecorder()
    learner = make_learner(output_directory, models_directory, 8, callbacks=[recorder, sharding], **settings)
    learner.train(make_dataset())
    assert recorder.steps == [3, 0] and sharding.is_sharded == uses_fsdp
    assert all(record.counts.anchors > 0 and record.counts.shortcuts > 0 for record in learner.history)


if __name__ == "__main__":
    directory, models_directory, uses_fsdp = Path(sys.argv[1]), sys.argv[2], sys.argv[3] == "fsdp2"
    if not uses_fsdp:
        Accelerator.multi_device = True  # Otherwise Accelerate does not wrap a single rank's model in DDP.
    run_trainer(directory, uses_fsdp)
    run_learner(directory / "fp32", models_directory, uses_fsdp)
    run_learner(
        directory / "bf16", models_directory, uses_fsdp, bf16=True, optim="adamw_torch_fused", learning_rate=1e-3
    )
    os._exit(0)  # As in two_ranks.py.
