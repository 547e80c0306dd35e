"""Steps that read image files, against the same steps on preloaded tensors. A turn is an epoch."""

import random
from collections.abc import Iterator
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from itertools import product
from pathlib import Path
from unittest.mock import patch

from PIL import Image
from transformers import TrainerCallback

from hf_cflat import ContinualLearner
from hf_cflat.continual.task_trainer import TaskTrainer
from hf_cflat.data import open_image, read_train_and_test
from scripts.benchmark.timing import RoundRobinTimer, format_ratio, raise_on_failure, run_interleaved
from scripts.benchmark.workload import Row, Workload

HEADER = ["Workload", "Time from files", "In the first epoch", "In the last"]
_TILE_SIZE = 100
_MAX_TILE_COUNT = 500


def write_large_images(workload: Workload, directory: Path, image_count: int, size: tuple[int, int]) -> None:
    """Write two class directories of JPEG files, each a mosaic of a workload's training images.

    Args:
        workload: The source of the tiles.
        directory: The parent of the class directories.
        image_count: The number of files in all.
        size: Their width and height in pixels.
    """
    with workload.create_config() as args:
        images = read_train_and_test(None, args, seed=0)[0].images
    encoded_tiles = images.encoded(range(min(len(images), _MAX_TILE_COUNT)))
    tiles = [open_image(encoded).resize((_TILE_SIZE, _TILE_SIZE)) for encoded in encoded_tiles]
    generator = random.Random(0)
    for index in range(image_count):
        mosaic = Image.new("RGB", size)
        for left, top in product(*(range(0, side, _TILE_SIZE) for side in size)):
            mosaic.paste(generator.choice(tiles), (left, top))
        class_directory = directory / "ab"[index % 2]
        class_directory.mkdir(parents=True, exist_ok=True)
        mosaic.save(class_directory / f"{index}.jpg", quality=92)


def measure_feeding(workload: Workload) -> Iterator[Row]:
    """Yield the row of one dataset.

    Args:
        workload: The model and the data. Its `turn_count` is the number of epochs.
    """
    participants = {name: partial(_run_participant, workload, name == "tensors") for name in ("files", "tensors")}
    files, tensors = raise_on_failure(run_interleaved(participants, workload.turn_count, workload.timeout))
    epoch_ratios = [f"{files.seconds[epoch] / tensors.seconds[epoch]:.2f}" for epoch in (0, -1)]
    yield [workload.name, format_ratio(files.seconds, tensors.seconds), *epoch_ratios]


@dataclass
class _EpochTimer(TrainerCallback):
    timer: RoundRobinTimer

    def on_train_begin(self, *args: object, **kwargs: object) -> None:
        self.timer.wait_for_turn()

    def on_epoch_end(self, *args: object, **kwargs: object) -> None:
        self.timer.wait_for_turn()


def _run_participant(workload: Workload, is_preloaded: bool, timer: RoundRobinTimer) -> None:
    get_loader = TaskTrainer.get_train_dataloader
    preload = patch.object(TaskTrainer, "get_train_dataloader", lambda trainer: list(get_loader(trainer)))
    with (
        workload.create_config(
            rule="none", method="finetune", num_tasks=1, num_train_epochs=workload.turn_count
        ) as args,
        preload if is_preloaded else nullcontext(),
    ):
        ContinualLearner(args, [_EpochTimer(timer)]).train()
