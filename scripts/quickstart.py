"""Learn the ten digits two at a time: by naive fine-tuning, by the default method, and from all images at once."""

import tempfile
from typing import Any

import datasets
import numpy as np
import rich
from PIL import Image
from rich.table import Table
from sklearn.datasets import load_digits

from hf_cflat import ContinualConfig, ContinualLearner

SHARED_SETTINGS: dict[str, Any] = {
    "model_name_or_path": "timm/vit_tiny_patch16_224.augreg_in21k_ft_in1k",
    "image_size": 48,
    "num_tasks": 5,
}
RUNS: dict[str, dict[str, Any]] = {
    "Naive fine-tuning": {"method": "finetune", "rule": "none", "learning_rate": 1e-4},
    "Default": {},
    "Joint training": {"method": "finetune", "rule": "none", "learning_rate": 1e-4, "merge_tasks": True},
}
COLUMNS = {"Accuracy": "last_accuracy", "Forgetting": "forgetting", "Passes/step": "passes_per_step"}


def load_digit_images() -> datasets.DatasetDict:
    """Return the handwritten digits (Alpaydin and Kaynak, UCI) that ship with scikit-learn, in two splits."""
    source = load_digits()
    images = [Image.fromarray(pixels) for pixels in (source.images * 255 / 16).astype(np.uint8)]
    return datasets.Dataset.from_dict({"image": images, "label": source.target}).train_test_split(0.3, seed=0)


def main(**overrides: Any) -> dict[str, dict[str, Any]]:
    """Train each of `RUNS`, print a table of their results, and return the results by name.

    Args:
        **overrides: Settings of `ContinualConfig` that replace those of every run.
    """
    dataset = load_digit_images()
    table = Table("Training", *COLUMNS, title="Ten digits in five tasks, without stored images")
    results = {}
    for name, settings in RUNS.items():
        with tempfile.TemporaryDirectory() as output_dir:
            args = ContinualConfig(output_dir, **SHARED_SETTINGS | settings | overrides)
            results[name] = ContinualLearner(args).train(dataset)
        values = [results[name][key] for key in COLUMNS.values()]
        table.add_row(name, *("-" if value is None else f"{value:.2f}" for value in values))
    rich.print(table)
    return results


if __name__ == "__main__":
    main()
