import json
import os
import subprocess
import sys
from dataclasses import fields
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest
import torch
import transformers as hf

from hf_cflat import ContinualConfig
from hf_cflat.cli import main
from hf_cflat.cli.launch import manage_rank
from hf_cflat.cli.settings import parse_settings
from hf_cflat.settings.reader import SettingsReader
from tests import tiny

ROOT = Path(__file__).parents[2]


def parse_yaml(tmp_path, text, *flags):
    path = tmp_path / "settings.yaml"
    path.write_bytes(text if isinstance(text, bytes) else text.encode())
    return parse_settings(ContinualConfig, ["--config", str(path), "--model_name_or_path", "m", *flags], "", "", [])


@pytest.fixture
def required_flags(checkpoints, color_dataset_directory, tmp_path):
    return [
        "--model_name_or_path",
        checkpoints["vit"],
        "--dataset_name",
        color_dataset_directory,
        "--output_dir",
        str(tmp_path / "run"),
    ]


def test_help_imports_no_torch():
    command = [sys.executable, "-X", "importtime", "-m", "hf_cflat", "--help"]
    process = subprocess.run(command, check=True, capture_output=True, text=True)
    assert "train" in process.stdout and "hf_cflat.cli" in process.stderr and "torch" not in process.stderr


def test_train_help_lists_own_and_inherited_flags(capsys):
    with pytest.raises(SystemExit, match="0"):
        main(["train", "--help-all"])
    text = capsys.readouterr().out
    assert all(f"--{flag}" in text for flag in ("config", "rho", "classes_per_task", "gradient_accumulation_steps"))


def test_three_flags_are_enough_under_accelerate_launch(required_flags, tmp_path):
    command = [sys.executable, "-m", "accelerate.commands.launch", str(ROOT / "scripts/train.py"), *required_flags]
    environment = {name: value for name, value in os.environ.items() if name != "OMP_NUM_THREADS"}
    process = subprocess.run(
        command, check=True, capture_output=True, text=True, env=environment | {"CUDA_VISIBLE_DEVICES": ""}
    )
    results = json.loads((tmp_path / "run/results.json").read_bytes())
    assert f"Last {results['last_accuracy']:.2f}" in process.stdout and "Task 1/1" in process.stderr
    assert (results["config"]["method"], results["config"]["rule"], results["forgetting"]) == (
        ContinualConfig.method,
        "turbo",
        None,
    )
    assert results["config"]["reuse_scale"] == 0.1 and results["tasks"][0]["anchors"] > 0
    if psutil.cpu_count(logical=False) > 1:
        assert " 1 threads" not in results["versions"]["hardware"]


def test_class_order_is_the_same_from_yaml_and_from_flags(tmp_path):
    assert parse_yaml(tmp_path, "class_order: [007, deep blue, 2]").class_order == ["007", "deep blue", "2"]
    assert parse_yaml(tmp_path, "class_order: [0, 1]", "--class_order", "1", "0").class_order == ["1", "0"]


def test_every_boolean_flag_works_without_a_value():
    reader = SettingsReader([ContinualConfig], "", "", "")
    names = [field.name for field in fields(ContinualConfig) if field.init and field.type in (bool, bool | None)]
    assert {"disable_tqdm", "bf16", "tf32"} < set(names)
    assert reader.parse_flags([f"--{name}" for name in names])[0] == dict.fromkeys(names, True)


@pytest.mark.parametrize(
    ("environment", "launcher_environment", "launcher_flags", "expected"),
    [
        ({"ACCELERATE_MIXED_PRECISION": "no"}, {}, [], [12]),
        ({"TORCHELASTIC_RUN_ID": "none", "LOCAL_WORLD_SIZE": "4"}, {}, ["--output_dir", "threads"], [3]),
        ({"TORCHELASTIC_RUN_ID": "none", "LOCAL_WORLD_SIZE": "16"}, {}, [], [1]),
        ({"TORCHELASTIC_RUN_ID": "none"}, {"OMP_NUM_THREADS": "1"}, [], []),
        ({"ACCELERATE_MIXED_PRECISION": "no"}, {}, ["--num_cpu_threads_per_process=1"], []),
        ({}, {}, [], []),
    ],
)
def test_rank_gets_its_share_of_the_cores(monkeypatch, environment, launcher_environment, launcher_flags, expected):
    launcher = SimpleNamespace(environ=lambda: launcher_environment, cmdline=lambda: launcher_flags)
    thread_counts = []
    monkeypatch.setattr(os, "environ", environment | {"OMP_NUM_THREADS": "1"})
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(12), raising=False)
    monkeypatch.setattr(psutil, "cpu_count", lambda logical: 32)
    monkeypatch.setattr(psutil, "Process", lambda _: launcher)
    monkeypatch.setattr(torch, "set_num_threads", thread_counts.append)
    with manage_rank():
        assert thread_counts == expected


def test_yaml_values_parse_like_flags(tmp_path):
    text = "learning_rate: 1e-3\nsave_strategy: no\nrule: none\nbf16: no\nrho: 0.1\n"
    text += "image_size:\nrun_name: 007\nreport_to: [none]"
    args = parse_yaml(tmp_path, text, "--rho", "0.2")
    assert (args.learning_rate, args.save_strategy, args.rule, args.bf16) == (1e-3, "no", "none", False)
    assert (args.rho, args.image_size, args.run_name, args.report_to) == (0.2, None, "007", [])


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_yaml_with_windows_encoding_and_mixed_case(tmp_path, encoding):
    text = "# é\r\n\r\nMethod: iCaRL\r\nnum-tasks : 3\r\nHorizontal_Flip: FALSE\r\nOptim: SGD\r\nbf16: Off\r\n"
    args = parse_yaml(tmp_path, text.encode(encoding))
    assert (args.method, args.num_tasks, args.horizontal_flip, args.optim, args.bf16) == (
        "icarl",
        3,
        False,
        "sgd",
        False,
    )


def test_later_settings_override_a_recipe(tmp_path):
    scratch = f"extends: {ROOT}/configs/cifar100-scratch/der.yaml\n"
    args = parse_yaml(tmp_path, scratch, "--num_train_epochs", "2", "--method_options", '{"auxiliary_weight": 2}')
    assert (args.for_task(0).num_train_epochs, args.for_task(0).weight_decay, args.weight_decay) == (2, 5e-4, 2e-4)
    assert args.method_options == {"auxiliary_weight": 2, "align_weights": True}
    args = parse_yaml(
        tmp_path, scratch + "first_task: {weight_decay: 1}\nweight_decay: 2\nlearning_rate:\nlr_milestones: []"
    )
    assert (args.for_task(0).weight_decay, args.weight_decay, args.learning_rate, args.lr_milestones) == (
        1,
        2,
        None,
        None,
    )


@pytest.fixture
def get_error_line(capsys, tmp_path):
    """Runs the command, asserts that it exits with one line and writes nothing, and returns that line."""

    def get_error_line(*flags):
        before = {path: path.stat().st_mtime_ns for path in tmp_path.rglob("*")}
        capsys.readouterr()
        with pytest.raises(SystemExit, match="2"):
            main(["train", *map(str, flags)])
        assert {path: path.stat().st_mtime_ns for path in tmp_path.rglob("*")} == before
        (line,) = capsys.readouterr().err.splitlines()
        return line

    return get_error_line


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--num_task 2", "Did you mean --num_tasks?"),
        ("--method gem", "ease, ewc, fecam"),
        ("--method ease --lora_rank 4", "cannot use LoRA"),
        ("--method l2p --model_name_or_path scratch:resnet32", "l2p needs a plain ViT"),
        ("--method ranpac --model_name_or_path scratch:resnet32", "needs a plain ViT"),
        ("--lora_rank 4 --model_name_or_path scratch:resnet32", "LoRA adapts linear layers"),
        ("--model_name_or_path scratch:resnet50", "scratch:resnet18"),
        ('--method ease --method_options {"alpha":1}', "ease has no option 'alpha'"),
        ('--method ease --method_options {"adapter_width":1.5}', "adapter_width=1.5"),
        ('--method ease --method_options {"adapter_width":0}', "adapter_width=0"),
        ("--method_options width=3", "Cannot read method_options"),
        ("--method_file no-such.py", "no-such.py does not exist"),
        (
            "--activation_checkpointing true --model_name_or_path scratch:resnet32",
            "cannot use activation_checkpointing",
        ),
        ('--method der --method_options {"auxiliary_weight":-1}', "auxiliary_weight=-1.0"),
        ("--rule fast", "rule='fast' is unknown"),
        ("--optim sdg", "--optim"),
        ("--lr_scheduler_type wavy", "wavy"),
        ("--report_to nowhere", "nowhere"),
        ("--report_to swanlab", "swanlab is not installed"),
        ("--optim sgd --optim_args momentum", "optim_args"),
        ("--optim sgd --optim_args momentun=0.9", "optim_args='momentun' is unknown"),
        ("--optim sgd --optim_args nesterov=true", "momentum"),
        ("--lr_scheduler_type cosine_with_min_lr", "min_lr"),
        ('--lr_scheduler_kwargs {"cycles":2}', "cycles"),
        ("--save_strategy best", "save_strategy='best'"),
        ("--learning_rate 0", "learning_rate=0.0"),
        ("--rho -1", "rho=-1.0 is out of range"),
        ("--learning_rate fast", "--learning_rate"),
        ("--learning_rate nan", "learning_rate=nan"),
        ("--num_train_epochs 0", "num_train_epochs=0.0"),
        ("--per_device_train_batch_size 0", "per_device_train_batch_size=0"),
        ("--bf16 --fp16", "fp16 and bf16"),
        ('--first_task {"rho":1}', "first_task='rho' is unknown"),
        ('--first_task {"num_train_epochs":-1}', "num_train_epochs=-1.0"),
        ("--num_tasks 7", "needs 7 classes, but the dataset has 6"),
        ("--num_tasks 2 --classes_per_task 4", "needs 8 classes"),
        ("--memory_size 5", "Raise memory_size"),
        ("--label_column_name color", "no column 'color'"),
        ("--eval_split_name dev", "no split named dev, only train, test"),
        ("--dataset_name no/such/directory", "dataset_name='no/such/directory'"),
        ("--model_name_or_path no/such/directory", "the model 'no/such/directory'"),
        ("--config no-such.yaml", "Cannot read no-such.yaml"),
        ("--deepspeed zero.json", "DeepSpeed"),
        ("--bf16_full_eval", "Weights stay in fp32"),
        ("--eval_strategy epoch", "evaluates after every task"),
        ("--dataloader_drop_last --per_device_train_batch_size 500", "dataloader_drop_last"),
    ],
)
def test_invalid_flags_are_rejected(get_error_line, required_flags, flags, cause):
    assert cause in get_error_line(*required_flags, *flags.split())


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("rho: 0.1\nlerning_rate: 1", "line 2: 'lerning_rate' is not a known setting. Did you mean learning_rate?"),
        ("rho: 0.1\nrho: 0.2", "line 2: rho is set twice"),
        ("rho: 0,1", "line 1: argument --rho: invalid float value: '0,1'"),
        ("rho: [0.1, 0.2]", "line 1"),
        ("trigger_spread: range", "line 1"),
        ("bf16: perhaps", "line 1"),
        ("extends: bad.yaml", "extends itself"),
        ("extends: [absent.yaml]", "absent.yaml"),
        ("rho = 0.1", "holds no settings"),
        ("rho: 0.1\n\trule: sam", "line 2"),
    ],
)
def test_invalid_files_are_rejected(get_error_line, required_flags, tmp_path, text, cause):
    (tmp_path / "bad.yaml").write_text(text)
    assert cause in get_error_line(*required_flags, "--config", tmp_path / "bad.yaml")


def test_missing_settings_are_named(get_error_line):
    assert "Missing --model_name_or_path, --dataset_name" in get_error_line("--output_dir", "out")


def test_text_model_is_rejected(get_error_line, required_flags, tmp_path):
    hf.BertConfig().save_pretrained(tmp_path / "bert")
    assert "bert model, which does not classify images" in get_error_line(
        *required_flags, "--model_name_or_path", tmp_path / "bert"
    )


def test_holdout_is_logged_without_a_test_split(required_flags, color_dataset, tmp_path, capsys):
    color_dataset["train"].to_parquet(tmp_path / "data/train.parquet")
    main(["train", *required_flags, "--dataset_name", str(tmp_path / "data"), "--method", "simplecil"])
    assert "of its 72 images are held out" in capsys.readouterr().err


def test_output_dir_with_a_model_is_rejected(get_error_line, required_flags, tmp_path):
    tiny.save_checkpoint("vit", tmp_path / "run")
    assert "Choose another output_dir" in get_error_line(*required_flags)


def test_foreign_run_json_is_not_overwritten(get_error_line, required_flags, tmp_path):
    (tmp_path / "run").mkdir()
    (tmp_path / "run/run.json").write_text("{}")
    assert "run.json, from another program" in get_error_line(*required_flags)


def test_class_directories_train_and_unreadable_image_is_named(get_error_line, required_flags, color_dataset, tmp_path):
    for name, split in color_dataset.items():
        for row, example in enumerate(split.select(range(12))):
            directory = tmp_path / "images" / name / f"kind {example['kind']}"
            directory.mkdir(parents=True, exist_ok=True)
            example["picture"].save(directory / f"{row}.jpg")
    main(["train", *required_flags, "--dataset_name", str(tmp_path / "images"), "--output_dir", str(tmp_path / "good")])
    assert sorted(hf.AutoConfig.from_pretrained(tmp_path / "good/task-0").label2id) == [f"kind {i}" for i in range(6)]
    unreadable = tmp_path / "images/train/kind 2/2.jpg"
    unreadable.write_text("not an image")
    assert f"Cannot read {unreadable}" in get_error_line(*required_flags, "--dataset_name", tmp_path / "images")
