"""A cache of views in a temporary file. Decoding an image takes longer than training on it on a GPU."""

import io
import shutil
import tempfile
from collections.abc import Hashable
from contextlib import suppress

import numpy as np

from hf_cflat.data.views import Size

MAX_CACHE_BYTES = 8 * 2**30
MAX_FREE_SPACE_FRACTION = 0.25


class ViewCache:
    """Keeps views until it is full. Its file has no name, so it disappears with the process.

    The operating system serves the file from memory, and unlike the heap can reclaim that under a memory limit.
    """

    def __init__(self) -> None:
        self._file = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
        free_bytes = shutil.disk_usage(tempfile.gettempdir()).free
        self._remaining_bytes = min(MAX_CACHE_BYTES, MAX_FREE_SPACE_FRACTION * free_bytes)
        self._entries: dict[Hashable, tuple[int, Size]] = {}

    def __contains__(self, key: Hashable) -> bool:
        return key in self._entries

    def put(self, key: Hashable, pixels: np.ndarray, original_size: Size) -> None:
        """Store a view, unless the cache or the disk is full.

        Args:
            key: Identifies the image and its transform.
            pixels: The view's contiguous pixels.
            original_size: The width and the height of its image.
        """
        if pixels.nbytes > self._remaining_bytes or key in self._entries:
            return
        self._remaining_bytes -= pixels.nbytes
        with suppress(OSError):
            offset = self._file.seek(0, io.SEEK_END)
            if self._file.write(pixels.data) == pixels.nbytes:
                self._entries[key] = offset, original_size
                return
        self.clear()  # Checkpoints may need the space.

    def read(self, key: Hashable, pixels: np.ndarray) -> Size:
        """Copy a stored view into an array, and return the width and the height of its image.

        Args:
            key: The key of a view that the cache contains.
            pixels: The contiguous array to overwrite.
        """
        offset, original_size = self._entries[key]
        self._file.seek(offset)
        self._file.readinto(pixels.data)
        return original_size

    def clear(self) -> None:
        """Delete all views, and store no more."""
        self._entries, self._remaining_bytes = {}, 0
        self._file.truncate(0)  # Closing frees nothing while a forked worker holds the descriptor.

    def close(self) -> None:
        """Delete the file."""
        self.clear()
        self._file.close()
