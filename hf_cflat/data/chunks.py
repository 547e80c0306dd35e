"""Row selection that bounds memory: chunks of a task's images, and seeded samples of each class."""

from collections.abc import Iterable, Iterator

import numpy as np

from hf_cflat.data.images import LabeledImages

CHUNK_SIZE = 10_000


def in_chunks(images: LabeledImages) -> Iterator[LabeledImages]:
    """Yield consecutive chunks of at most `CHUNK_SIZE` images, so that a chunk's features fit in memory.

    Args:
        images: The images to iterate over. If they fit in one chunk, the same object is yielded.
    """
    if 0 < len(images) <= CHUNK_SIZE:
        yield images
        return
    for start in range(0, len(images), CHUNK_SIZE):
        yield images.select(np.arange(start, min(start + CHUNK_SIZE, len(images))))


def chunk_by_class(images: LabeledImages, min_class_size: int) -> Iterator[LabeledImages]:
    """Yield chunks such that no class spans two of them.

    Args:
        images: The images to iterate over.
        min_class_size: A class larger than both this and `CHUNK_SIZE` is reduced to a seeded sample of the larger.
    """
    chunk_rows: list[np.ndarray] = []
    for label in np.unique(images.labels):
        class_rows = sample_classes(images.labels, [label], max(CHUNK_SIZE, min_class_size), seed=0)
        if chunk_rows and sum(map(len, chunk_rows)) + len(class_rows) > CHUNK_SIZE:
            yield images.select(np.sort(np.concatenate(chunk_rows)))
            chunk_rows = []
        chunk_rows.append(class_rows)
    yield images.select(np.sort(np.concatenate(chunk_rows)))


def sample_classes(labels: np.ndarray, classes: Iterable[int], limit: int | None, seed: int) -> np.ndarray:
    """Return the sorted row indices of some classes.

    Args:
        labels: The label of each row.
        classes: The labels to select.
        limit: A class with more rows is reduced to a random sample of this size. None selects all rows.
        seed: The seed of the samples.
    """
    rows = [np.random.RandomState(seed).permutation(np.flatnonzero(labels == label))[:limit] for label in classes]
    return np.sort(np.concatenate([np.empty(0, dtype=int), *rows]))
