"""Storage for cached test features. With an encoder for each task, they grow quadratically with the task count."""

import io
from pathlib import Path
from tempfile import SpooledTemporaryFile
from typing import NamedTuple

import torch
from torch import Tensor

from hf_cflat.atomic import wrap_save_errors

BYTES_IN_MEMORY = 32 * 2**20


class FeatureLocation(NamedTuple):
    """The location of a tensor in a `FeatureStore`.

    Args:
        offset: Its offset in bytes.
        shape: Its shape.
    """

    offset: int
    shape: torch.Size


class FeatureStore:
    """An append-only store of fp32 tensors, which moves from memory to a temporary file past `BYTES_IN_MEMORY`.

    Args:
        directory: The directory of the temporary file.
    """

    def __init__(self, directory: Path) -> None:
        self.directory = directory
        self.file = SpooledTemporaryFile(BYTES_IN_MEMORY, dir=str(directory))  # noqa: SIM115

    def put(self, features: Tensor) -> FeatureLocation:
        """Append a tensor, and return its location.

        Args:
            features: A tensor on any device.

        Raises:
            SaveError: The file could not be written.
        """
        with wrap_save_errors(self.directory / "test features"):
            location = FeatureLocation(self.file.seek(0, io.SEEK_END), features.shape)
            self.file.write(features.float().numpy(force=True).tobytes())
            self.file.flush()
        return location

    def get(self, location: FeatureLocation) -> Tensor:
        """Return a stored tensor, on the CPU.

        Args:
            location: What `put` returned.
        """
        features = torch.empty(location.shape, dtype=torch.float32)
        self.file.seek(location.offset)
        self.file.readinto(features.numpy().data)
        return features

    def close(self) -> None:
        """Delete the stored tensors."""
        self.file.close()
