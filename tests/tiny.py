"""Tiny random models and small synthetic datasets."""

import json
import os
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path
from unittest.mock import patch

import datasets
import numpy as np
import torch
import transformers as hf
from accelerate import Accelerator
from PIL import Image

FAMILIES = ("vit", "dinov2", "resnet", "timm_vit", "timm_resnet")
SIZE = 32
COLORS = {
    "red": (220, 30, 30),
    "green": (30, 220, 30),
    "deep blue": (30, 30, 220),
    "a|b": (220, 220, 30),
    "[bold]écru": (220, 220, 220),
    "007": (30, 30, 30),
}
SEVEN_COLORS = COLORS | {"violet": (220, 30, 220)}
PUBLISHED_SETTINGS = {"reuse_scale": 0.8, "max_passes": 4, "plain_steps": 0}
SHORT_RUN_SETTINGS = {
    "method": "icarl",
    "num_tasks": 3,
    "num_train_epochs": 2,
    "per_device_train_batch_size": 8,
    "learning_rate": 3e-3,
    "max_passes": 4,  # Tasks this short would otherwise have no shortcuts.
    "plain_steps": 0,
    "lean": 0,
    "memory_size": 24,
    "use_cpu": True,
    "bf16": False,
    "disable_tqdm": True,
}
SMALL_METHOD_OPTIONS = {
    "ranpac": {"projection_width": 64},
    "ewc": {"fisher_samples": 5},
    "dualprompt": {"general_blocks": 1, "expert_blocks": 1},
    "coda_prompt": {"prompted_blocks": 2},
}
TRAINED_TASK_COUNTS = {"simplecil": 0, "ranpac": 1, "aper": 1, "fecam": 1}
"""The methods that train in fewer than all tasks."""


def get_small_method_options(method):
    return {"method_options": SMALL_METHOD_OPTIONS[method]} if method in SMALL_METHOD_OPTIONS else {}


def make_network(family="vit", seed=0, num_labels=3, **changes):
    torch.manual_seed(seed)
    encoder = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "image_size": SIZE, "patch_size": 8}
    timm_data = {"input_size": [3, SIZE, SIZE], "mean": [0.5] * 3, "std": [0.25] * 3, "crop_pct": 0.9}
    config_class, options = {
        "vit": (hf.ViTConfig, encoder | {"intermediate_size": 32}),
        "dinov2": (hf.Dinov2Config, encoder),
        "resnet": (
            hf.ResNetConfig,
            {"embedding_size": 8, "hidden_sizes": [8, 16], "depths": [1, 1], "layer_type": "basic"},
        ),
        "timm_vit": (
            hf.TimmWrapperConfig,
            {
                "architecture": "vit_tiny_patch16_224",
                "model_args": {"img_size": SIZE, "patch_size": 8, "embed_dim": 18, "depth": 2},
                "pretrained_cfg": timm_data,
            },
        ),
        "timm_resnet": (
            hf.TimmWrapperConfig,
            {
                "architecture": "resnet18",
                "model_args": {"layers": [1, 1, 1, 1], "channels": [8, 8, 8, 16]},
                "pretrained_cfg": timm_data,
            },
        ),
    }[family]
    return hf.AutoModelForImageClassification.from_config(config_class(num_labels=num_labels, **options | changes))


def save_checkpoint(family, directory, **changes):
    make_network(family, **changes).save_pretrained(directory)
    square = {"height": SIZE, "width": SIZE}
    processors = {
        "vit": hf.ViTImageProcessor(size=square),
        "dinov2": hf.BitImageProcessor(size={"shortest_edge": SIZE + 4}, crop_size=square),
        "resnet": hf.ConvNextImageProcessor(size={"shortest_edge": SIZE}, crop_pct=0.875),
    }
    if family in processors:
        processors[family].save_pretrained(directory)
    return str(directory)


def make_noisy_image(color, rng, size=(24, 20)):
    return Image.fromarray(np.clip(rng.normal(color, 30, (*size, 3)), 0, 255).astype(np.uint8))


def make_color_dataset(train=12, test=5, names=COLORS):
    """Noisy patches, one color to a class."""
    rng = np.random.default_rng(0)
    features = datasets.Features(picture=datasets.Image(), kind=datasets.ClassLabel(names=list(names)))

    def make_split(per_class):
        labels = list(names) * per_class
        columns = {"picture": [make_noisy_image(names[label], rng) for label in labels], "kind": labels}
        return datasets.Dataset.from_dict(columns, features)

    return datasets.DatasetDict(train=make_split(train), test=make_split(test))


def write_class_directories(directory, names, count=10, seed=0):
    """Class directories of the named colors."""
    rng = np.random.default_rng(seed)
    for name in names:
        (Path(directory) / name).mkdir(parents=True)
        for index in range(count):
            make_noisy_image(SEVEN_COLORS[name], rng).save(Path(directory) / name / f"{index}.png")
    return str(directory)


def filter_by_labels(data, labels):
    """The images of some classes of `make_color_dataset`."""
    rows = {name: np.flatnonzero(np.isin(split["kind"][:], labels)) for name, split in data.items()}
    return datasets.DatasetDict({name: data[name].select(rows[name]) for name in data})


def make_examples(count=32):
    """Random images for a bare Trainer."""
    generator = torch.Generator().manual_seed(1)
    return [{"pixel_values": torch.randn(3, SIZE, SIZE, generator=generator), "labels": i % 3} for i in range(count)]


class InterruptCallback(hf.TrainerCallback):
    """Raises KeyboardInterrupt after a number of steps."""

    def __init__(self, steps):
        self.steps = steps

    def on_step_begin(self, args, state, control, **kwargs):
        self.steps -= 1
        if self.steps < 0:
            raise KeyboardInterrupt


class StartStepRecorder(hf.TrainerCallback):
    """The step at which each trainer starts, which distinguishes a resume from a restart."""

    def __init__(self):
        self.steps = []

    def on_train_begin(self, args, state, control, **kwargs):
        self.steps.append(state.global_step)


class SignalCallback(hf.TrainerCallback):
    """Sends this process a signal in the middle of a step."""

    def __init__(self, signal_number, steps):
        self.signal_number, self.steps = signal_number, steps

    def on_pre_optimizer_step(self, args, state, control, **kwargs):
        self.steps -= 1
        if self.steps == 0:
            os.kill(os.getpid(), self.signal_number)


def enable_cpu_grad_scaler(monkeypatch):
    """Accelerate builds a scaler for accelerators only."""
    upstream_init = Accelerator.__init__

    def init(self, *args, **kwargs):
        upstream_init(self, *args, **kwargs)
        self.scaler = torch.amp.GradScaler("cpu", init_scale=1024)

    monkeypatch.setattr(Accelerator, "__init__", init)
    monkeypatch.setattr(
        Accelerator, "unscale_gradients", lambda self: self.scaler.unscale_(self._optimizers[0].optimizer)
    )


@contextmanager
def disable_fsync_and_forced_gc():
    """Neither changes a result. Every save flushes to disk, and every Trainer starts with a full garbage collection."""
    with patch("os.fsync", lambda descriptor: None), patch("accelerate.utils.memory.gc"):
        yield


def run_python(program, *arguments):
    """Return the JSON that a program prints in a new process. Garbage collection would add a third to its imports."""
    command = [sys.executable, "-c", f"import gc\ngc.disable()\n{program}\ngc.freeze()", *arguments]
    return json.loads(subprocess.check_output(command))


def read_files(directory):
    return {
        str(path.relative_to(directory)): path.read_bytes() for path in Path(directory).rglob("*") if path.is_file()
    }


def assert_same_tasks(left, right):
    """Every file but the one with the timings is equal."""
    left, right = read_files(left), read_files(right)
    assert left.keys() == right.keys()
    different = [name for name in left if left[name] != right[name] and name != "learner.json"]
    assert not different, different


def assert_same_weights(left, right, tolerance=0.0):
    torch.testing.assert_close(left.state_dict(), right.state_dict(), atol=tolerance, rtol=0)
