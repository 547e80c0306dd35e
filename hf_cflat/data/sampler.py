"""The images of each training step. They depend on the seed and the epoch, and not on the number of ranks."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np


@dataclass
class StepSampler:
    """A batch sampler that yields one rank's micro-batches, `micro_batch_count` for each step, without padding.

    An epoch's steps differ in size by one image at most: 34 images at `step_size=32` give 17 and 17. Adam normalizes
    the gradient's scale, so a step of 2 images would move the weights as far as a step of 32.

    It yields `epoch * image_count + row`, so that persistent workers know the epoch. All ranks yield equally often, so
    a small step gives some of them an empty micro-batch.

    Args:
        image_count: The size of the dataset.
        seed: With `epoch`, determines the permutation.
        step_size: The maximum number of images in a step, over all ranks.
        max_batch_size: The maximum number of images in a micro-batch.
        rank: This process's index.
        world_size: The number of ranks.
        drop_last: Whether to omit the remainder of `image_count / step_size` from each epoch of several steps.
        needs_pairs: Whether to avoid micro-batches of one image, for which BatchNorm has no statistics.
        epoch: The current epoch.
    """

    image_count: int
    seed: int
    step_size: int
    max_batch_size: int
    rank: int = 0
    world_size: int = 1
    drop_last: bool = False
    needs_pairs: bool = False
    epoch: int = 0

    @property
    def images_per_epoch(self) -> int:
        """The number of images in an epoch. The omitted ones differ in each epoch."""
        remainder = self.image_count % self.step_size
        if self.image_count > self.step_size and (self.drop_last or (self.needs_pairs and remainder == 1)):
            return self.image_count - remainder
        return self.image_count

    @property
    def steps_per_epoch(self) -> int:
        """The number of optimizer steps in an epoch."""
        return math.ceil(self.images_per_epoch / self.step_size)

    @property
    def batch_size(self) -> int:
        """The size of a micro-batch when all ranks share a step of `step_size` images evenly."""
        micro_batches_per_rank = math.ceil(self.step_size / (self.world_size * self.max_batch_size))
        return math.ceil(self.step_size / (self.world_size * micro_batches_per_rank))

    @property
    def micro_batch_count(self) -> int:
        """The number of micro-batches of each rank in a step, which is `gradient_accumulation_steps`."""
        largest_step_size = math.ceil(self.images_per_epoch / self.steps_per_epoch)
        return math.ceil(largest_step_size / (self.world_size * self.batch_size))

    def set_epoch(self, epoch: int) -> None:
        """Select the permutation of the next iteration.

        Args:
            epoch: The epoch, counted from 0.
        """
        self.epoch = epoch

    def __len__(self) -> int:
        return self.steps_per_epoch * self.micro_batch_count

    def __iter__(self) -> Iterator[list[int]]:
        rows = np.random.default_rng([self.seed, self.epoch]).permutation(self.image_count)[: self.images_per_epoch]
        for step_indices in np.array_split(self.epoch * self.image_count + rows, self.steps_per_epoch):
            for indices in np.array_split(step_indices, self.micro_batch_count):
                # As few ranks as suffice, since BatchNorm's statistics are noisy in small batches.
                rank_count = math.ceil(len(indices) / self.batch_size)
                batch = np.array_split(indices, rank_count)[self.rank].tolist() if self.rank < rank_count else []
                yield batch * 2 if self.needs_pairs and len(batch) == 1 else batch
