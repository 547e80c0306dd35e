import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from hf_cflat import ContinualLearner, InputError
from hf_cflat.optim import RULES
from tests import tiny
from tests.continual import one_gpu_rank
from tests.continual import two_ranks as job

ROOT = Path(__file__).parents[2]
TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--rdzv_backend=c10d", "--rdzv_endpoint=127.0.0.1:0"]
TORCHRUN += ["--local_addr=127.0.0.1"]
ACCELERATE_LAUNCH = [sys.executable, "-m", "accelerate.commands.launch", "--config_file"]


@pytest.fixture(scope="module")
def models_directory(checkpoints):
    return Path(checkpoints["vit"]).parent


@pytest.fixture(scope="module")
def job_directory(models_directory, tmp_path_factory):
    """The output of two_ranks.py."""
    directory = tmp_path_factory.mktemp("two-ranks")
    callbacks = [tiny.InterruptCallback(13)]
    learner = job.make_learner(directory / "one-to-two", models_directory, 8, callbacks=callbacks, save_steps=3)
    with pytest.raises(KeyboardInterrupt):
        learner.train(job.make_dataset())
    command = [*TORCHRUN, "--nproc_per_node=2", "-m", job.__name__, directory, models_directory]
    subprocess.run(command, check=True, timeout=900, cwd=ROOT)
    return directory


@pytest.fixture
def load_state(job_directory):
    """Returns a function that loads a case's state, and asserts that it is bit-equal on both ranks."""

    def load_state(name):
        first, second = (load_file(job_directory / f"{name}-{rank}") for rank in range(2))
        torch.testing.assert_close(first, second, atol=0, rtol=0)
        return first

    return load_state


def assert_close_states(actual, expected):
    for name in actual.keys() | expected.keys():
        # A cached direction is a normalized difference of two nearly equal gradients, which amplifies rounding.
        tolerance = 2e-3 if name.startswith("g_v") else 2e-5
        if name.startswith(("head.", "classifier.")):
            tolerance *= max(expected[name].abs().max().item(), 1)  # An LDA head's weights are in the thousands.
        torch.testing.assert_close(
            actual[name], expected[name], atol=tolerance, rtol=1e-4, msg=lambda message, name=name: f"{name}: {message}"
        )


def assert_close_runs(actual_directory, expected_directory):
    directories = (actual_directory, expected_directory)
    assert_close_states(*(load_file(directory / "task-1/model.safetensors") for directory in directories))
    actual, expected = (json.loads((directory / "results.json").read_bytes()) for directory in directories)
    assert all(actual[key] == expected[key] for key in ("class_accuracies", "passes_per_step"))


@pytest.mark.parametrize("name", job.TRAINER_CASES)
def test_two_ranks_of_two_micro_batches_equal_one_batch(load_state, tmp_path, name):
    trainer = job.make_trainer(tmp_path, 16, **job.TRAINER_CASES[name])
    trainer.train()
    assert_close_states(load_state(f"trainer-{name}"), job.gather_state(trainer.model, trainer.rule))
    assert (trainer.rule.counts.anchors + trainer.rule.counts.shortcuts > 0) == (name != "none")


def test_loss_spike_on_one_rank_triggers_both(load_state):
    triggered = load_state("spike")["triggered"]
    assert triggered[4] == triggered[7] == 1 and triggered[5] == triggered[8] == 0


def test_infinite_loss_on_one_rank_stops_both_with_unchanged_state(load_state, tmp_path):
    trainer = job.make_trainer(tmp_path, 16, max_steps=4, lr_scheduler_type="constant")
    trainer.train()
    assert_close_states(load_state("infinite"), job.gather_state(trainer.model, trainer.rule))


@pytest.mark.parametrize("name", job.LEARNER_CASES)
def test_method_ends_equal_on_both_ranks_and_in_one_process(
    load_state, job_directory, models_directory, tmp_path, name
):
    load_state(f"learner-{name}")
    results = json.loads((job_directory / name / "results.json").read_bytes())
    saved = ContinualLearner.from_pretrained(job_directory / name / "task-1", use_cpu=True)
    assert saved.evaluate(job.make_dataset())["task_accuracies"] == results["accuracy_matrix"][-1]
    assert name == "simplecil" or saved.history[0].counts.anchors > 0
    if name not in job.MICRO_BATCH_DEPENDENT_CASES:
        job.make_learner(tmp_path, models_directory, 8, **job.LEARNER_CASES[name]).train(job.make_dataset())
        assert_close_runs(job_directory / name, tmp_path)


def test_extension_edit_and_failed_update_agree_on_both_ranks(load_state, job_directory):
    saved = ContinualLearner.from_pretrained(job_directory / "maintained/task-2", use_cpu=True)
    torch.testing.assert_close(load_state("maintained"), saved.model.state_dict(), atol=0, rtol=0)
    assert "crimson" in saved.model.class_names and (job_directory / "maintained/failed-task-3").is_dir()


@pytest.mark.parametrize("name", ["two-to-two", "faults"])
def test_signal_or_error_on_one_rank_stops_both_and_the_run_ends_bit_equal(job_directory, name):
    tiny.assert_same_tasks(job_directory / name / "task-1", job_directory / "icarl/task-1")


def test_run_resumes_inside_a_task_on_another_world_size(job_directory, models_directory):
    directory, dataset, recorder = job_directory / "two-to-one", job.make_dataset(), tiny.StartStepRecorder()
    assert (directory / "training/task-1/checkpoint-3").is_dir()
    with pytest.raises(InputError, match="per_device_train_batch_size=4, not 5"):
        job.make_learner(directory, models_directory, 5).train(dataset)
    job.make_learner(directory, models_directory, 4, callbacks=[recorder]).train(dataset)
    assert recorder.steps == [3]
    job.make_learner(directory, models_directory, 8).train(dataset)  # The same global batch size is accepted too.
    assert_close_runs(directory, job_directory / "icarl")
    assert_close_runs(job_directory / "one-to-two", job_directory / "icarl")


@pytest.mark.parametrize("rule", RULES)
def test_rule_on_sharded_weights_equals_one_process(load_state, rule):
    assert_close_states(load_state(f"sharded-{rule}"), job.run_plain_loop(rule))


def test_trainer_under_fsdp_resumes_and_equals_ddp(load_state, job_directory):
    assert_close_states(load_state("fsdp-trainer"), load_state("trainer-turbo"))
    with pytest.raises(InputError, match="saved with fsdp on"):
        job.make_trainer(job_directory / "fsdp", 16).train(resume_from_checkpoint=True)


@pytest.mark.parametrize("name", job.FSDP_CASES)
def test_method_under_fsdp_resumes_and_equals_ddp(load_state, job_directory, name):
    actual, expected = load_state(f"fsdp-learner-{name}"), load_state(f"learner-{name}")
    if name == "ranpac":
        # Its head solves a ridge system of 66 images and 64 features. At the chosen penalty of 1e-8 the condition
        # number is 7e12, so Gram matrices that differ by 2e-8 gave weights that differ by 1e-4, in directions that
        # no image spans. The logits of the training images are well conditioned, and ‖HWᵀ‖² = tr(W G Wᵀ).
        gram = load_file(job_directory / "ranpac/task-1/ridge_statistics.safetensors")["gram"]
        head = expected.pop("head.weight").double()
        difference = actual.pop("head.weight").double() - head
        assert (difference @ gram @ difference.T).trace().sqrt() < 2e-5 * (head @ gram @ head.T).trace().sqrt()
    assert_close_states(actual, expected)


def test_compilation_under_fsdp_changes_no_weight(job_directory):
    assert_close_runs(job_directory / "fsdp-compiled", job_directory / "icarl")


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("strategy", ["ddp", "fsdp2"])
def test_one_nccl_rank_resumes_and_equals_one_process_on_a_gpu(models_directory, tmp_path, strategy):
    launchers = {
        "ddp": [*TORCHRUN, "--nproc_per_node=1"],
        "fsdp2": [*ACCELERATE_LAUNCH, "configs/accelerate/fsdp2.yaml", "--num_processes=1"],
    }
    command = [*launchers[strategy], "-m", one_gpu_rank.__name__, tmp_path, models_directory, strategy]
    subprocess.run(command, check=True, timeout=300, cwd=ROOT)

    trainer = job.make_trainer(tmp_path / "expected-trainer", 8, 2, **one_gpu_rank.SETTINGS)
    trainer.train()
    expected_weights = {name: tensor.cpu() for name, tensor in trainer.model.state_dict().items()}
    # The patch embedding runs in TF32, which has 10 bits of mantissa.
    torch.testing.assert_close(load_file(tmp_path / "trainer-weights"), expected_weights, atol=5e-4, rtol=0)
    job.make_learner(tmp_path / "expected", models_directory, 8, **one_gpu_rank.SETTINGS).train(job.make_dataset())
    weights = [load_file(tmp_path / name / "task-1/model.safetensors") for name in ("fp32", "expected")]
    torch.testing.assert_close(*weights, atol=5e-4, rtol=0)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
@pytest.mark.parametrize("strategy", ["ddp", "fsdp2"])
def test_two_gpus_with_accumulation_equal_one(checkpoints, color_dataset_directory, tmp_path, strategy):
    flags = ["--model_name_or_path", checkpoints["vit"], "--dataset_name", color_dataset_directory, "--num_tasks", "2"]
    flags += ["--optim", "sgd", "--bf16", "false", "--per_device_train_batch_size", "4", "--save_steps", "2"]
    flags += ["--method", "icarl"]
    launchers = {1: [sys.executable], 2: [*ACCELERATE_LAUNCH, f"configs/accelerate/{strategy}.yaml"]}
    for rank_count, launcher in launchers.items():
        command = [*launcher, "scripts/train.py", *flags, "--gradient_accumulation_steps", str(4 // rank_count)]
        subprocess.run([*command, "--output_dir", tmp_path / str(rank_count)], check=True, timeout=300, cwd=ROOT)
    assert json.loads((tmp_path / "2/results.json").read_bytes())["passes_per_step"] > 1
    weights = [load_file(tmp_path / str(rank_count) / "task-1/model.safetensors") for rank_count in launchers]
    # TF32, the default of CUDA convolutions, rounds to about 1e-3 and depends on the batch's shape.
    torch.testing.assert_close(*weights, atol=2e-3, rtol=0)


def test_ranks_without_a_shared_output_directory_stop_before_training(job_directory):
    assert (job_directory / "unshared-0").is_dir() and not any(job_directory.glob("unshared-*/t*"))


def test_two_machines_train_in_a_shared_output_directory(checkpoints, color_dataset_directory, tmp_path):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    launcher = [*ACCELERATE_LAUNCH, ROOT / "configs/accelerate/machines.yaml", "--num_machines", "2"]
    launcher += ["--num_processes", "2", "--main_process_ip", "127.0.0.1", "--main_process_port", str(port)]
    command = [ROOT / "scripts/train.py", "--model_name_or_path", checkpoints["vit"], "--use_cpu", "--num_tasks", "2"]
    command += ["--dataset_name", color_dataset_directory, "--output_dir", tmp_path]
    processes = [subprocess.Popen([*launcher, "--machine_rank", str(rank), *command]) for rank in range(2)]
    assert [process.wait(timeout=240) for process in processes] == [0, 0]
    assert json.loads((tmp_path / "results.json").read_bytes())["versions"]["hardware"].startswith("2 ×")


def test_slurm_script_passes_its_cores_and_shutdown_timeout_to_srun(tmp_path):
    mocks = {"scontrol": "echo node1; echo node2", "srun": 'echo "$TORCH_ELASTIC_SHUTDOWN_TIMEOUT" "$@"'}
    for name, script in mocks.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{script}\n")
        (tmp_path / name).chmod(0o755)
    environment = {"PATH": f"{tmp_path}{os.pathsep}{os.environ['PATH']}", "SLURM_JOB_NODELIST": "node[1-2]"}
    environment |= {"SLURM_NNODES": "2", "SLURM_GPUS_ON_NODE": "4", "SLURM_JOB_ID": "7", "SLURM_CPUS_PER_TASK": "32"}
    output = subprocess.check_output(["bash", ROOT / "scripts/train.slurm", "--seed", "1"], env=environment, text=True)
    timeout, *arguments = output.split()
    assert 30 < int(timeout) < 120  # Above torchrun's default, and before the time limit.
    assert "--cpus-per-task=32" in arguments[: arguments.index("bash")]
    assert "--num_processes 8 --main_process_ip node1" in output and output.endswith("scripts/train.py --seed 1\n")
