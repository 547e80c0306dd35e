"""Loading batches of views onto the device, from a cache or through the decoder pool."""

from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from typing import Self

import numpy as np
import torch
from torch import Tensor
from transformers import TrainingArguments

from hf_cflat.continual.decoder_pool import DecoderPool
from hf_cflat.data import LabeledImages
from hf_cflat.data.view_cache import ViewCache
from hf_cflat.data.views import Size, Views, ViewTransform
from hf_cflat.models import Preprocessing

MAX_IMAGES_PER_JOB = 16
MAX_PIXELS_PER_JOB = MAX_IMAGES_PER_JOB * 224**2
"""Workers return views in shared memory. The default pool needs 40 MiB of it, and a container has 64 by default."""


def get_test_transform(preprocessing: Preprocessing) -> ViewTransform:
    """Return the transform of a model's test views, which training and inference share in the cache.

    Args:
        preprocessing: The model's preprocessing.
    """
    return ViewTransform(preprocessing.size, preprocessing.resize)


class ViewLoader:
    """Loads views. Neither the workers nor the cache change a pixel.

    Args:
        args: The source of the device and of `dataloader_pin_memory`.
        pool: Decodes the images.
        cache: If given, keeps the decoded views.
    """

    def __init__(self, args: TrainingArguments, pool: DecoderPool, cache: ViewCache | None = None) -> None:
        self.args = args
        self.pool = pool
        self.cache = cache
        self._pins_memory = args.dataloader_pin_memory and args.device.type == "cuda"

    @classmethod
    @contextmanager
    def open(cls, args: TrainingArguments) -> Iterator[Self]:
        """Yield a loader that has its own pool, and no cache.

        Args:
            args: The source of the device and of the `dataloader_*` settings.
        """
        with DecoderPool(args) as pool:
            yield cls(args, pool)

    @contextmanager
    def with_new_cache(self) -> Iterator[Self]:
        """Yield a loader that shares this one's pool, and whose cache lasts until the end of the block."""
        with closing(ViewCache()) as cache:
            yield type(self)(self.args, self.pool, cache)

    def iterate_batches(
        self, images: LabeledImages, batches: Sequence[Sequence[int]], transform: ViewTransform
    ) -> Iterator[Views]:
        """Yield the views of each batch, with their pixels on the device. The host does not wait for the copy.

        Args:
            images: The images.
            batches: The row indices of each batch.
            transform: Defines the views.

        Raises:
            InputError: An image cannot be read.
        """
        ids, cache = images.ids.tolist(), self.cache
        missing_rows = [row for rows in batches for row in rows if cache is None or (transform, ids[row]) not in cache]
        decoded, missing_row_set = self._decode_rows(images, missing_rows, transform), set(missing_rows)
        for rows in batches:
            shape = (len(rows), 3, transform.side, transform.side)
            pixels, sizes = torch.empty(shape, dtype=torch.uint8, pin_memory=self._pins_memory), []
            for row, target in zip(rows, pixels.numpy(), strict=True):
                key = transform, ids[row]
                if cache is not None and row not in missing_row_set and key in cache:
                    sizes.append(cache.read(key, target))
                    continue
                # A full disk clears the cache, so a row can be absent although it was not requested.
                target[:], size = next(
                    decoded if row in missing_row_set else self._decode_rows(images, [row], transform)
                )
                sizes.append(size)
                if cache is not None:
                    cache.put(key, target, size)
            yield Views(self.copy_to_device(pixels), sizes)

    def copy_to_device(self, tensor: Tensor) -> Tensor:
        """Start copying a tensor to the device.

        Args:
            tensor: A tensor on the CPU.
        """
        source = tensor.pin_memory() if self._pins_memory else tensor
        return source.to(self.args.device, non_blocking=self._pins_memory)

    def _decode_rows(
        self, images: LabeledImages, rows: list[int], transform: ViewTransform
    ) -> Iterator[tuple[np.ndarray, Size]]:
        job_size = min(max(MAX_PIXELS_PER_JOB // transform.side**2, 1), MAX_IMAGES_PER_JOB)
        chunks = (rows[start : start + job_size] for start in range(0, len(rows), job_size))
        jobs = ((images.get_entries(chunk), images.labels[chunk]) for chunk in chunks)
        for views in self.pool.map(transform.decode, jobs):
            yield from zip(views.pixels.numpy(), views.original_sizes, strict=True)
