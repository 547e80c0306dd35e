"""Time each operation on a saved classifier of 10 and of 10,000 classes. Prints JSON lines of seconds.

python -m scripts.maintenance.timing

The backbone has ViT-B's width, one block and one patch, so that the classes dominate the time.
"""

import json
import sys
from collections.abc import Callable
from contextlib import redirect_stdout
from pathlib import Path
from tempfile import TemporaryDirectory
from time import perf_counter
from typing import Any

import datasets
import numpy as np
from PIL import Image
from transformers import ViTConfig, ViTForImageClassification, ViTImageProcessor

from hf_cflat import ContinualConfig, ContinualLearner
from hf_cflat.analysis import Run, write_report

IMAGE_SIZE = 8
SETTINGS: dict[str, Any] = {"disable_tqdm": True, "bf16": False, "method_options": {"train_backbone": False}}


def make_images(classes: range, count: int) -> datasets.Dataset:
    """Return `count` noisy copies of one random pattern for each class."""
    noise, images = np.random.default_rng(count), []
    for label in classes:
        pattern = np.random.default_rng(label).uniform(0, 200, (IMAGE_SIZE, IMAGE_SIZE, 3))
        images += [Image.fromarray((pattern + noise.uniform(0, 55, pattern.shape)).astype("u1")) for _ in range(count)]
    return datasets.Dataset.from_dict({"image": images, "label": [f"c{label}" for label in np.repeat(classes, count)]})


def measure_operations(class_count: int, directory: Path) -> dict[str, float]:
    """Return the seconds of each operation, including the loading and the saving of its task."""
    checkpoint, run = directory / "checkpoint", directory / "run"
    config = ViTConfig.from_dict({"num_hidden_layers": 1, "image_size": IMAGE_SIZE, "patch_size": IMAGE_SIZE})
    config.num_labels = class_count
    ViTForImageClassification(config).save_pretrained(checkpoint)
    ViTImageProcessor(size={"height": IMAGE_SIZE, "width": IMAGE_SIZE}).save_pretrained(checkpoint)
    data = {"train": make_images(range(class_count), 2), "test": make_images(range(class_count), 1)}
    ContinualLearner(ContinualConfig(str(run), model_name_or_path=str(checkpoint), **SETTINGS)).train(data)
    new_classes, old_images = range(class_count, class_count + 5), make_images(range(10), 10)
    new_data = {"train": make_images(new_classes, 20), "test": make_images(new_classes, 5)}

    def load(path: Path) -> ContinualLearner:
        return ContinualLearner.from_pretrained(path, output_dir=str(run), **SETTINGS)

    operations: dict[str, Callable[[], object]] = {
        "extend": lambda: load(checkpoint).learn(new_data, output_dir=str(directory / "extended")),
        "learn": lambda: load(run / "task-0").learn(new_data, regression_dataset=old_images),
        "remove": lambda: load(run / "task-1").edit(run, remove=["c0"]),
        "rename": lambda: load(run / "task-2").edit(run, rename={"c1": "renamed"}),
        "merge": lambda: load(run / "task-3").edit(run, merge={"merged": ["c2", "c3"]}),
        "predict": lambda: load(run / "task-4").predict(old_images["image"], top_k=5),
        "report": lambda: write_report([Run.load(run)], run / "report"),
    }
    seconds = {}
    for name, operation in operations.items():
        start = perf_counter()
        operation()
        seconds[name] = round(perf_counter() - start, 2)
    return seconds


if __name__ == "__main__":
    for class_count in (10, 10_000):
        with TemporaryDirectory() as root, redirect_stdout(sys.stderr):
            timings = measure_operations(class_count, Path(root))
        print(json.dumps({"classes": class_count, **timings}), flush=True)
