"""Measure calibration, unknown detection, label checks and extension on real images. Prints JSON lines.

python -m scripts.maintenance.accuracy MODEL CIFAR100 CARS

It uses only classes 50 to 99 of each dataset, since the defaults were chosen on classes 0 to 49.
"""

import argparse
import json
import shutil
import sys
from collections.abc import Iterable, Sequence
from contextlib import redirect_stdout, suppress
from hashlib import sha256
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import datasets
import numpy as np
from PIL import Image

from hf_cflat import ContinualConfig, ContinualLearner, RegressionError
from hf_cflat.continual.scoring import compute_reliability
from hf_cflat.formats.checks import compute_calibration_error

SETTINGS: dict[str, Any] = {"disable_tqdm": True, "bf16": False}
CLASS_ORDER = (50 + np.random.default_rng(0).permutation(50)).tolist()
DISTINCT_CIFAR_CLASSES = [60, 68, 76, 82, 96]
"""Plain, road, skyscraper, sunflower and willow tree, which ImageNet-1k does not have."""
IMAGENET_CIFAR_CLASSES = [55, 63, 65, 73, 75, 77, 78, 79, 80, 85, 88, 89, 93, 97]
"""Animals and vehicles that it does have."""


class Source:
    """A dataset with a column of images and one of 100 or more classes."""

    def __init__(self, path: str, image_column: str, label_column: str) -> None:
        self.name, self.splits = Path(path).name, datasets.load_dataset(path)
        self.image_column, self.label_column = image_column, label_column

    def select(self, split: str, classes: Iterable[int], count: int, start: int = 0) -> datasets.Dataset:
        """Return `count` images of each class, with the columns `image` and `label`, which is a name."""
        table = self.splits[split]
        labels = np.array(table[self.label_column][:])
        rows = np.concatenate([np.flatnonzero(labels == label)[start : start + count] for label in classes])
        names = table.features[self.label_column].int2str(labels[rows].tolist())
        images = table.select(rows).select_columns(self.image_column).flatten_indices(keep_in_memory=True)
        return images.rename_columns({self.image_column: "image"}).add_column("label", names)

    def select_task(self, classes: Sequence[int], count: int) -> dict[str, datasets.Dataset]:
        """Return `count` training images and one test image of each class."""
        return {"train": self.select("train", classes, count), "test": self.select("test", classes, 1)}


def predict(learner: ContinualLearner, table: datasets.Dataset) -> dict[str, np.ndarray]:
    """Return each key of the predictions as an array."""
    images: Iterable[Image.Image] = table["image"]
    predictions = learner.predict(images)
    return {key: np.array([prediction[key] for prediction in predictions]) for key in predictions[0]}


def to_percent(mask: np.ndarray) -> float:
    """Return the share of true values."""
    return round(100 * float(mask.mean()), 1)


def measure_scores(model: str, image_size: int, source: Source, other: Source, directory: Path) -> dict[str, Any]:
    """Learn 30 classes in three tasks, score the result, and then learn a faulty task."""
    known, unseen = CLASS_ORDER[:30], CLASS_ORDER[30:]
    args = ContinualConfig(str(directory), model_name_or_path=model, image_size=image_size, num_tasks=3, **SETTINGS)
    (learner := ContinualLearner(args)).train(source.select_task(known, 30))
    test = source.select("test", known, 70)
    scores = predict(learner, test)
    is_correct = scores["label"] == np.array(test["label"][:])
    result = {
        "images": len(test),
        "accuracy": to_percent(is_correct),
        "known flagged": to_percent(scores["is_unknown"]),
    }
    result["ECE"] = round(compute_calibration_error(compute_reliability(scores["score"], is_correct)), 3)
    for name, table in {"near": source.select("test", unseen, 20), "far": other.select("test", unseen, 20)}.items():
        unknown = predict(learner, table)
        result[f"{name} flagged"] = to_percent(unknown["is_unknown"])
        result[f"{name} by softmax"] = to_percent(
            unknown["score"] < np.quantile(scores["score"], scores["is_unknown"].mean())
        )

    # Five new classes with a tenth of their labels changed, and two old classes under new names.
    clean = source.select("train", unseen[:5], 30)
    labels, names = np.array(clean["label"][:], dtype=object), list(dict.fromkeys(clean["label"]))
    labels[::10] = [names[(names.index(name) + 1) % 5] for name in labels[::10]]
    copies = source.select("test", known[:2], 20)
    copy_labels = [f"copy of {name}" for name in copies["label"]]
    train = datasets.concatenate_datasets([clean, copies]).remove_columns("label")
    train = train.add_column("label", [*labels, *copy_labels])
    with suppress(RegressionError):
        learner.learn(
            {"train": train, "test": source.select("test", unseen[:5], 1)},
            regression_dataset=source.select("test", known, 20, start=20),
            max_accuracy_drop=0,
        )
    task = json.loads((directory / "results.json").read_bytes())["tasks"][-1]
    found = [entry["label"] == f"copy of {entry['predicted_label']}" for entry in task.get("collisions", [])]
    result |= {"old before": task["regression"]["before"], "old after": task["regression"]["after"]}
    result |= {"collisions found": sum(found), "other collisions": len(found) - sum(found)}
    issues_path = directory / "label_issues/task-3.json"
    issues = json.loads(issues_path.read_bytes())["images"] if issues_path.exists() else []
    listed = {issue["sha256"] for issue in issues if issue["label"] in names}
    changed = {sha256(row["image"]["bytes"]).hexdigest() for row in clean.select(range(0, len(clean), 10)).to_list()}
    return result | {"mislabeled": len(changed), "listed": len(listed), "listed correctly": len(listed & changed)}


def measure_extension(
    checkpoint: str, old_sets: dict[str, list[datasets.Dataset]], source: Source, classes: list[int], output: Path
) -> dict[str, Any]:
    """Add classes from 20 images each. Each value of `old_sets` holds images to score, and reference images."""
    original = ContinualLearner.from_pretrained(checkpoint, **SETTINGS)
    expected = {name: predict(original, test)["label"] for name, (test, _) in old_sets.items()}
    new_test, result = source.select("test", classes, 40), {}
    reference = datasets.concatenate_datasets([reference for _, reference in old_sets.values()])
    for suffix, reference_dataset in {"": None, " with reference": reference}.items():
        learner = ContinualLearner.from_pretrained(checkpoint, **SETTINGS)
        with TemporaryDirectory(dir=output) as run:
            learner.learn(source.select_task(classes, 20), output_dir=run, reference_dataset=reference_dataset)
        result[f"new accuracy{suffix}"] = to_percent(predict(learner, new_test)["label"] == new_test["label"][:])
        for name, (test, _) in old_sets.items():
            result[f"{name} unchanged{suffix}"] = to_percent(predict(learner, test)["label"] == expected[name])
    return result


def fine_tune(model: str, image_size: int, data: dict[str, datasets.Dataset], directory: Path) -> str:
    """Return the directory of a plain transformers classifier that was trained by cross-entropy."""
    settings = {"method": "finetune", "rule": "none", "image_size": image_size, **SETTINGS}
    ContinualLearner(ContinualConfig(str(directory / "run"), model_name_or_path=model, **settings)).train(data)
    ignored = shutil.ignore_patterns("learner.json", "cflat_state.safetensors")
    return str(shutil.copytree(directory / "run/task-0", directory / "checkpoint", ignore=ignored))


def iterate_results(
    model: str, image_size: int, cifar: Source, cars: Source, root: Path, extension_only: bool
) -> Iterable[dict[str, Any]]:
    """Run every measurement, or only those of the extension."""

    def select_old(source: Source, classes: Sequence[int], count: int) -> list[datasets.Dataset]:
        return [source.select("test", classes, count), source.select("train", classes, count // 3, start=30)]

    old_sets = {"cars": select_old(cars, CLASS_ORDER, 3), "cifar": select_old(cifar, IMAGENET_CIFAR_CLASSES, 12)}
    yield {"extend": "ImageNet"} | measure_extension(model, old_sets, cifar, DISTINCT_CIFAR_CLASSES, root)
    for source, other in ((cifar, cars), (cars, cifar)):
        if not extension_only:
            yield {"scores": source.name} | measure_scores(model, image_size, source, other, root / source.name)
        classes = [label for label in CLASS_ORDER if label not in DISTINCT_CIFAR_CLASSES][:10]
        checkpoint = fine_tune(model, image_size, source.select_task(classes, 30), root / f"tuned-{source.name}")
        old_sets = {"old": select_old(source, classes, 30)}
        yield {"extend": source.name} | measure_extension(checkpoint, old_sets, cifar, DISTINCT_CIFAR_CLASSES, root)


def create_parser(description: str | None, image_size: int) -> argparse.ArgumentParser:
    """Return a parser of the model, its `image_size` and both datasets, which it opens."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("model", help="An ImageNet-1k classifier.")
    parser.add_argument(
        "cifar100", type=lambda path: Source(path, "img", "fine_label"), help="With the columns img and fine_label."
    )
    parser.add_argument(
        "cars", type=lambda path: Source(path, "image", "label"), help="With the columns image and label."
    )
    parser.add_argument("--image_size", type=int, default=image_size, help="An extended ImageNet model keeps its own.")
    return parser


def main() -> None:
    """Print one line for each measurement."""
    parser = create_parser(__doc__, image_size=96)
    parser.add_argument("--extension_only", action="store_true", help="Skip the scores and the checks.")
    args = parser.parse_args()
    sources = args.cifar100, args.cars
    with TemporaryDirectory() as root, redirect_stdout(sys.stderr):
        for result in iterate_results(args.model, args.image_size, *sources, Path(root), args.extension_only):
            print(json.dumps(result), file=sys.__stdout__, flush=True)


if __name__ == "__main__":
    main()
