"""Labeled images, kept encoded until they are needed."""

import hashlib
import secrets
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import chain, starmap
from pathlib import Path
from typing import Any, Self, TypedDict, TypeVar
from uuid import uuid4

import datasets
import numpy as np
import pyarrow as pa
import torch
from datasets.utils.file_utils import xopen
from PIL import Image

from hf_cflat.data.image_codec import compute_content_digest, open_image
from hf_cflat.data.image_conversion import ImageDecodeError, wrap_decode_errors
from hf_cflat.errors import InputError

ENCODED_IMAGE = datasets.Image(decode=False)
LARGE_FILE_BYTES = 20_000
MAX_CHUNK_BYTES = 2**30
"""An Arrow binary array has 32-bit offsets, so one chunk must stay below 2 GiB."""
UNHASHED = 0
"""Replaces the content hash of an image that has not been hashed."""
_MAX_THREADS = 8
_HASH_JOB_SIZE = 16
_VERIFY_BATCH_SIZE = 64
_MAX_NAMED_IMAGES = 10

Item = TypeVar("Item")
Result = TypeVar("Result")
MapJobs = Callable[[Callable[..., Any], Iterable[tuple]], Iterable[Any]]
"""`itertools.starmap`, or an equivalent that calls a picklable function in workers."""


class ImageEntry(TypedDict):
    """An image file, as `datasets` stores it: its `bytes`, or else its `path`."""

    bytes: bytes | None
    path: str | None


def map_in_threads(function: Callable[[Item], Result], items: Sequence[Item]) -> list[Result]:
    """Map `function` over `items` in a thread pool. Pillow releases the GIL while it decodes.

    Args:
        function: A thread-safe function.
        items: Its arguments.
    """
    with ThreadPoolExecutor(min(torch.get_num_threads(), _MAX_THREADS)) as pool:
        return list(pool.map(function, items))


def _are_large_files(files: Sequence[bytes]) -> bool:
    return sum(map(len, files)) > LARGE_FILE_BYTES * len(files)


def _map_over_files(function: Callable[[bytes], Result], files: Sequence[bytes]) -> list[Result]:
    """Use threads only for large files. For small ones, they would contend for the GIL."""
    return map_in_threads(function, files) if _are_large_files(files) else list(map(function, files))


@dataclass(frozen=True)
class LabeledImages:
    """Encoded images and their labels.

    A method that reads images raises an `InputError` that names any that are missing or corrupt.

    Args:
        table: A dataset whose only column, `image`, holds the bytes or the path of each file.
        labels: The class index of each row.
        ids: An integer that identifies each image within this process, in every subset too. Default: new ones.
    """

    table: datasets.Dataset
    labels: np.ndarray
    ids: np.ndarray = field(default_factory=lambda: np.empty(0, dtype=np.int64))

    def __post_init__(self) -> None:
        if not len(self.ids):
            object.__setattr__(self, "ids", secrets.randbits(62) + np.arange(len(self.labels), dtype=np.int64))

    @classmethod
    def from_encoded(cls, images: Sequence[bytes], labels: Sequence[int]) -> Self:
        """Build an in-memory instance whose `ids` are the same whenever it is built from the same files.

        Args:
            images: The bytes of each image file.
            labels: The class index of each image.
        """
        instance = cls.from_entries([{"bytes": image, "path": None} for image in images], labels)
        return replace(instance, ids=np.array([hash(image) for image in images], dtype=np.int64))

    @classmethod
    def from_entries(cls, entries: Sequence[ImageEntry], labels: Sequence[int]) -> Self:
        """Build an in-memory instance of any total size.

        Args:
            entries: The bytes or the path of each image file.
            labels: The class index of each image.
        """
        chunks: list[list[ImageEntry]] = [[]]
        chunk_bytes = 0
        for entry in entries:
            byte_count = len(entry["bytes"] or b"") if entry else 0
            if chunk_bytes + byte_count > MAX_CHUNK_BYTES:
                chunks.append([])
                chunk_bytes = 0
            chunks[-1].append(entry)
            chunk_bytes += byte_count
        column = pa.chunked_array([pa.array(chunk, ENCODED_IMAGE.pa_type) for chunk in chunks])
        info = datasets.DatasetInfo(features=datasets.Features(image=ENCODED_IMAGE))
        # Without a fingerprint, `datasets` would merge the chunks to hash them.
        table = datasets.Dataset(pa.table({"image": column}), info, fingerprint=uuid4().hex)
        return cls(table, np.array(labels, dtype=np.int64))

    def __len__(self) -> int:
        return len(self.labels)

    def __add__(self, other: Self) -> Self:
        table = datasets.concatenate_datasets([self.table, other.table])
        return type(self)(table, np.concatenate([self.labels, other.labels]), np.concatenate([self.ids, other.ids]))

    def select(self, rows: np.ndarray) -> Self:
        """Return a subset, without copying its images.

        Args:
            rows: The row indices of the subset.
        """
        return type(self)(self.table.select(rows, keep_in_memory=True), self.labels[rows], self.ids[rows])

    def get_entries(self, rows: Sequence[int]) -> list[ImageEntry]:
        """Return the bytes or the path of image files, without reading a path.

        Args:
            rows: The row indices.
        """
        return self.table[list(rows)]["image"]

    def encoded(self, rows: Sequence[int]) -> list[bytes]:
        """Return the bytes of image files.

        Args:
            rows: The row indices to read.
        """
        results = [_try_call(_read_entry, entry) for entry in self.get_entries(rows)]
        return self._unwrap_results(rows, results)

    def map_encoded(self, function: Callable[[bytes], Result], rows: Sequence[int]) -> list[Result]:
        """Map a function over the bytes of image files.

        Args:
            function: A thread-safe function, which may raise `ImageDecodeError`.
            rows: The row indices to read.
        """
        return self._map_files(function, rows, self.encoded(rows))

    def preprocess(
        self, rows: Sequence[int], transform: Callable[[list[Image.Image]], Result], min_side: int | None = None
    ) -> list[Result]:
        """Decode images, and return the result of a transform on each of some consecutive groups of them.

        Args:
            rows: The row indices to read.
            transform: A thread-safe function of RGB images.
            min_side: Passed to `open_image`.
        """
        files, decode = self.encoded(rows), partial(open_image, min_side=min_side)
        if _are_large_files(files):  # One at a time, so that a batch is never in memory at full resolution.
            return self._map_files(lambda file: transform([decode(file)]), rows, files)
        return [transform(self._map_files(decode, rows, files))]

    def compute_hashes(self, rows: Sequence[int], map_jobs: MapJobs = starmap) -> np.ndarray:
        """Return 64-bit content hashes. Copies of an image have one hash, whatever their names and metadata.

        Args:
            rows: The row indices to read.
            map_jobs: Runs the jobs that decode and hash the images.
        """
        jobs = (
            (self.get_entries(rows[start : start + _HASH_JOB_SIZE]),) for start in range(0, len(rows), _HASH_JOB_SIZE)
        )
        digests = self._unwrap_results(rows, list(chain.from_iterable(map_jobs(_compute_digests, jobs))))
        return np.frombuffer(b"".join(digest[:8] for digest in digests), dtype="<i8")

    def verify(self, class_names: Sequence[str], content_hashes: np.ndarray | None = None) -> str:
        """Check that every image decodes, and return a digest of all labels and files. Stored runs compare it.

        Args:
            class_names: The name of each label, to describe an image that has no path.
            content_hashes: Each row's hash, or `UNHASHED`. An image that hashing has decoded is not decoded again.
        """
        hashes = np.full(len(self), UNHASHED) if content_hashes is None else content_hashes
        digest = hashlib.sha256(self.labels.tobytes())
        errors: dict[int, ImageDecodeError] = {}
        for batch_index, batch in enumerate(self.table.iter(_VERIFY_BATCH_SIZE)):
            files = {}
            for row, entry in enumerate(batch["image"], batch_index * _VERIFY_BATCH_SIZE):
                try:
                    file = _read_entry(entry)
                    digest.update(file)
                    # The content hash of an invalid file is that of its bytes.
                    if hashes[row] == UNHASHED or hashlib.sha256(file).digest().startswith(hashes[row].tobytes()):
                        files[row] = file
                except ImageDecodeError as error:
                    errors[row] = ImageDecodeError(str(error))
            results = _map_over_files(_find_decode_error, list(files.values()))
            errors |= {row: error for row, error in zip(files, results, strict=True) if error}
        if errors:
            fix = "Replace or remove those images." if len(errors) > 1 else "Replace or remove that image."
            raise InputError(f"{self._format_errors(errors, class_names)}. {fix}")
        return digest.hexdigest()

    def _map_files(self, function: Callable[[bytes], Result], rows: Sequence[int], files: list[bytes]) -> list[Result]:
        return self._unwrap_results(rows, _map_over_files(lambda file: _try_call(function, file), files))

    def _unwrap_results(self, rows: Sequence[int], results: list[Result | ImageDecodeError]) -> list[Result]:
        errors = {row: error for row, error in zip(rows, results, strict=True) if isinstance(error, ImageDecodeError)}
        if errors:
            raise InputError(f"{self._format_errors(errors)}. Restore the data, and run the command again.")
        return [result for result in results if not isinstance(result, ImageDecodeError)]

    def _format_errors(self, errors: Mapping[int, ImageDecodeError], class_names: Sequence[str] = ()) -> str:
        descriptions = []
        for row in sorted(errors)[:_MAX_NAMED_IMAGES]:
            name = (self.table[int(row)]["image"] or {}).get("path")
            if not name:
                label = self.labels[row]
                name = f"an image of class {class_names[label]!r}" if class_names else f"an image with label {label}"
            descriptions.append(f"{name} ({errors[row]})")
        unnamed_count = len(errors) - len(descriptions)
        return f"Cannot read {', '.join(descriptions)}" + (f" and {unnamed_count} more" if unnamed_count else "")


def _try_call(function: Callable[[Item], Result], item: Item) -> Result | ImageDecodeError:
    try:
        return function(item)
    except ImageDecodeError as error:
        return ImageDecodeError(str(error))  # Without the traceback, which references the image.


def _compute_digests(entries: Sequence[ImageEntry]) -> list[bytes | ImageDecodeError]:
    results = [_try_call(_read_entry, entry) for entry in entries]
    digests = iter(_map_over_files(compute_content_digest, [file for file in results if isinstance(file, bytes)]))
    return [next(digests) if isinstance(result, bytes) else result for result in results]


def _find_decode_error(file: bytes) -> ImageDecodeError | None:
    result = _try_call(lambda encoded: open_image(encoded, min_side=1), file)
    return result if isinstance(result, ImageDecodeError) else None


def _read_entry(entry: ImageEntry | None) -> bytes:
    if entry and entry["bytes"] is not None:
        return entry["bytes"]
    if not entry or not entry["path"]:
        raise ImageDecodeError("the row has no image")
    with wrap_decode_errors():
        if Path(entry["path"]).is_absolute():  # xopen would parse "::" in a file name as a chain of URLs.
            return Path(entry["path"]).read_bytes()
        with xopen(entry["path"], "rb") as file:
            return file.read()
