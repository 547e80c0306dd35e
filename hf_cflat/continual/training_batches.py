"""The data loader of a task's trainer."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch.utils.data import DataLoader, Dataset

from hf_cflat.continual.view_loader import ViewLoader, get_test_transform
from hf_cflat.data import AugmentationConfig, Augmenter, LabeledImages, StepSampler
from hf_cflat.errors import InputError
from hf_cflat.methods import Batch
from hf_cflat.models import Preprocessing


class TrainingBatches(Dataset):
    """Augmented batches on the device, indexed by the draws of a `StepSampler`. It uses no global random generator.

    A batch has `pixel_values`, `labels`, its `rows` in `images`, and the `count` of its distinct draws. For no draws,
    as on an idle rank, it is a placeholder whose `count` is 0.

    Args:
        images: The training images.
        sampler: Its order tells which images to decode ahead, and its seed determines the augmentation.
        loader: Loads the views.
        preprocessing: The model's test transform.
        config: The augmentation settings.
    """

    def __init__(
        self,
        images: LabeledImages,
        sampler: StepSampler,
        loader: ViewLoader,
        preprocessing: Preprocessing,
        config: AugmentationConfig,
    ) -> None:
        self.images = images
        self.sampler = sampler
        self.loader = loader
        self.preprocessing = preprocessing
        self.augmenter = Augmenter(config, preprocessing.size, sampler.seed)
        self._transform = self.augmenter.select_transform(images, get_test_transform(preprocessing))
        self._upcoming_draws: list[list[int]] = []
        """The draws of the batches that `_batches` has not returned, with the next one last."""
        self._batches: Iterator[Batch] = iter(())
        self._prefetched: Batch | InputError | None = None

    def __len__(self) -> int:
        return len(self.images)

    def __getitems__(self, draws: list[int]) -> Batch:
        """Return the batch of `draws`, which are an item of the sampler's current epoch."""
        if self._upcoming_draws[-1:] != [draws]:
            epoch_draws = list(self.sampler)
            remaining_draws = epoch_draws[epoch_draws.index(draws) :]
            self._upcoming_draws, self._prefetched = remaining_draws[::-1], None
            self._batches = self._iterate_batches(remaining_draws)
        self._upcoming_draws.pop()
        batch, self._prefetched = self._prefetched or next(self._batches), None
        if isinstance(batch, InputError):
            raise batch
        return batch

    def prefetch(self) -> None:
        """Prepare the epoch's next batch. The trainer calls this while the device runs a pass."""
        if self._prefetched is None and self._upcoming_draws:
            try:
                self._prefetched = next(self._batches)
            except InputError as error:  # Raised with its batch, where all ranks can share it.
                self._prefetched = error

    def _iterate_batches(self, batch_draws: Sequence[list[int]]) -> Iterator[Batch]:
        counts = [len(set(draws)) for draws in batch_draws]
        batch_draws = [draws or [0, 0] for draws in batch_draws]
        batch_rows = [[draw % len(self.images) for draw in draws] for draws in batch_draws]
        batch_views = self.loader.iterate_batches(self.images, batch_rows, self._transform)
        for count, draws, rows, views in zip(counts, batch_draws, batch_rows, batch_views, strict=True):
            pixel_values = self.preprocessing.scale(
                self.augmenter.augment_views(draws, views, self.loader.copy_to_device)
            )
            labels = self.loader.copy_to_device(torch.from_numpy(self.images.labels[rows]))
            device_rows = self.loader.copy_to_device(torch.tensor(rows))
            yield {"pixel_values": pixel_values, "labels": labels, "rows": device_rows, "count": count}


class TrainingLoader(DataLoader):
    """Yields the batches of an epoch. Accelerate must not prepare it, since that would pad with repeated images.

    Args:
        batches: The dataset, with its sampler.
    """

    def __init__(self, batches: TrainingBatches) -> None:
        # Without its own generator, each iteration would advance the one of the dropout masks.
        super().__init__(batches, batch_sampler=batches.sampler, collate_fn=_keep_batch, generator=torch.Generator())
        self.set_epoch = batches.sampler.set_epoch


def _keep_batch(batch: Any) -> Any:
    return batch
