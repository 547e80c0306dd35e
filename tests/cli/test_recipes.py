import json
import math
from pathlib import Path

import datasets
import numpy as np
import pytest
import torch
from transformers import TrainerCallback

from hf_cflat import ContinualConfig, ContinualLearner
from hf_cflat.cli.settings import parse_settings
from tests import tiny

CONFIGS = Path(__file__).parents[2] / "configs"
RECIPES = sorted(
    f"{path.parent.name}/{path.stem}"
    for path in CONFIGS.glob("*/*.yaml")
    if path.parent.name not in ("shared", "accelerate")
)
NUM_CLASSES = 4


@pytest.fixture(scope="module")
def dataset_root(tmp_path_factory):
    """CIFAR-100 as the Hub has it, with two label columns, and the class directories of the other datasets."""
    root, generator = tmp_path_factory.mktemp("dataset_root"), np.random.default_rng(0)
    labels = list(range(NUM_CLASSES)) * 2
    names = datasets.ClassLabel(num_classes=NUM_CLASSES)
    features = datasets.Features(img=datasets.Image(), fine_label=names, coarse_label=names)
    for split in ("train", "test"):
        images = [tiny.make_noisy_image(list(tiny.COLORS.values())[label], generator) for label in labels]
        columns = {"img": images, "fine_label": labels, "coarse_label": [0] * len(labels)}
        datasets.Dataset.from_dict(columns, features).to_parquet(root / f"cifar100/{split}.parquet")
        for row, (image, label) in enumerate(zip(images, labels, strict=True)):
            directory = root / f"directories/{split}/n0{label}"
            directory.mkdir(parents=True, exist_ok=True)
            image.save(directory / f"{row}.jpg")
    return root


class OptimizerStepRecorder(TrainerCallback):
    """Records what the optimizer is about to use in every step."""

    def __init__(self):
        self.steps = []

    def on_pre_optimizer_step(self, args, state, control, optimizer, **kwargs):
        groups = [
            {name: group.get(name) for name in ("lr", "momentum", "weight_decay")} for group in optimizer.param_groups
        ]
        self.steps.append(
            {"optimizer": type(optimizer.optimizer), "clip": args.max_grad_norm, "groups": groups, "rule": args.rule}
        )


@pytest.fixture
def run_recipe(checkpoints, dataset_root, tmp_path):
    def run_recipe(recipe, *flags):
        data = dataset_root / ("cifar100" if recipe.startswith("cifar100") else "directories")
        flags = [*flags, "--config", CONFIGS / f"{recipe}.yaml", "--dataset_name", data, "--output_dir", tmp_path]
        flags += ["--classes_per_task", 2, "--disable_tqdm", True, "--use_cpu", "--bf16", False]
        flags += ["--image_size", 8] if "scratch" in recipe else ["--model_name_or_path", checkpoints["timm_vit"]]
        small_options = tiny.SMALL_METHOD_OPTIONS.get(recipe.partition("/")[2])
        flags += ["--method_options", json.dumps(small_options)] if small_options else []
        flags += ["--per_device_train_batch_size", 4] if "coda_prompt" in recipe else []  # It drops a short batch.
        recorder = OptimizerStepRecorder()
        args = parse_settings(ContinualConfig, list(map(str, flags)), "", "", [])
        return ContinualLearner(args, [recorder]).train(), recorder.steps

    return run_recipe


@pytest.mark.parametrize("recipe", RECIPES)
def test_every_recipe_trains_with_its_optimizer(run_recipe, recipe):
    results, steps = run_recipe(recipe, "--max_steps", 1)
    dataset, method = recipe.split("/")
    assert (results["config"]["method"], len(results["accuracy_matrix"])) == (method, 2)
    assert (results["config"]["reuse_scale"], results["config"]["lean"]) == (0.8, 0)
    assert len(steps) == tiny.TRAINED_TASK_COUNTS.get(method, 2)
    optimizer = torch.optim.AdamW if method in ("l2p", "dualprompt", "coda_prompt") else torch.optim.SGD
    optimizer = torch.optim.Adam if recipe == "objectnet/ease" else optimizer
    for step in steps:
        assert (step["optimizer"], step["clip"]) == (optimizer, 0)
        assert all(group["momentum"] == (0.9 if optimizer is torch.optim.SGD else None) for group in step["groups"])
    config = parse_settings(ContinualConfig, ["--config", str(CONFIGS / f"{recipe}.yaml")], "", "", [])
    assert config.output_dir == f"runs/{dataset}-{method}" and dataset.removesuffix("-scratch") in config.dataset_name


def test_vit_recipe_decays_all_weights_with_first_task_override(run_recipe):
    _, steps = run_recipe("cifar100/icarl")
    expected = [[{"lr": 1e-3, "momentum": 0.9, "weight_decay": decay}] for decay in [5e-4] * 20 + [2e-4] * 20]
    assert [step["groups"] for step in steps] == expected


def test_cosine_schedule_steps_once_per_epoch(run_recipe):
    _, steps = run_recipe("cifar100/ranpac", "--per_device_train_batch_size", 2, "--num_train_epochs", 5)
    expected = [0.01 * (1 + math.cos(math.pi * (step // 2) / 5)) / 2 for step in range(10)]
    assert [step["groups"][0]["lr"] for step in steps] == pytest.approx(expected)


def test_warmup_increases_within_its_epoch(run_recipe):
    _, steps = run_recipe(
        "cifar100/ranpac", "--per_device_train_batch_size", 1, "--num_train_epochs", 2, "--warmup_steps", 1
    )
    assert [step["groups"][0]["lr"] for step in steps] == pytest.approx([0, 0.0025, 0.005, 0.0075, *[0.01] * 4])


def test_milestones_and_first_task_without_rule(run_recipe):
    first_task = '{"num_train_epochs": 3, "lr_milestones": [1, 2]}'
    _, steps = run_recipe(
        "cifar100-scratch/icarl", "--first_task", first_task, "--num_train_epochs", 3, "--lr_milestones", 2
    )
    assert [step["groups"][0]["lr"] for step in steps] == pytest.approx([0.1, 0.01, 0.001, 0.1, 0.1, 0.01])
    assert [step["rule"] for step in steps] == ["none"] * 3 + ["turbo"] * 3
