"""Listing of files on disk, and recognition of image files."""

import logging
import os
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path

from PIL import Image

from hf_cflat.errors import InputError, wrap_errors

logger = logging.getLogger("hf_cflat")

PathLike = str | os.PathLike[str]

# Image formats that Pillow reads only with a plug-in, or of which it reads only the thumbnail.
_UNSUPPORTED_SUFFIXES = {
    *(".jxl", ".svg", ".exr", ".dcm"),
    *(".dng", ".cr2", ".cr3", ".nef", ".arw", ".orf", ".raf", ".rw2"),
}
# Without the heic extra, decoding these raises an error that names it.
_HEIF_SUFFIXES = {".heic", ".heif", ".hif"}
_NON_IMAGE_SUFFIXES = {".h5", ".hdf", ".mpg", ".mpeg", ".pdf"}
_SYSTEM_NAMES = {
    *("thumbs.db", "ehthumbs.db", "desktop.ini", "icon\r"),
    *("__macosx", "__pycache__", "@eadir", "$recycle.bin"),
}
_SAMPLE_SIZE = 3


def is_image_file(root: Path, file: str, image_suffixes: Collection[str]) -> bool:
    """Return whether a file is an image: by its extension or, if it has none, by its header.

    Args:
        root: A directory.
        file: The file's path, relative to `root`.
        image_suffixes: The result of `get_image_suffixes`.
    """
    if get_suffix(file):
        return get_suffix(file) in image_suffixes
    with suppress(OSError), Image.open(root / file):
        return True
    return False


def find_image_files(paths: Iterable[PathLike] | PathLike) -> Iterator[Path]:
    """Lazily yield the given files, and the images below the given directories in sorted order.

    Args:
        paths: Image files and directories.

    Raises:
        InputError: A path does not exist, or a directory holds no image.
    """
    image_suffixes = get_image_suffixes()
    for path in map(Path, [paths] if isinstance(paths, str | os.PathLike) else paths):
        if not os.path.exists(path):  # noqa: PTH110 (Path.exists raises for a name that is too long)
            raise InputError(f"{path} does not exist. Give an image file or a directory of images.")
        if not path.is_dir():
            yield path
            continue
        images = (path / file for file in walk_files(path) if is_image_file(path, file, image_suffixes))
        first_image = next(images, None)
        if first_image is None:
            raise InputError(f"{path} holds no image. Give an image file or a directory of images.")
        yield first_image
        yield from images


def walk_files(directory: Path, ancestors: tuple[Path, ...] = ()) -> Iterator[str]:
    """Yield the relative POSIX paths of the files below a directory in sorted order, without hidden and system files.

    Args:
        directory: The directory to walk. Symbolic links are followed.
        ancestors: The resolved directories above it, which end a cycle of links.

    Raises:
        InputError: A directory is unreadable, or a symbolic link is dangling.
    """
    resolved = directory.resolve()
    if resolved in ancestors:
        return
    for name in list_directory(directory):
        if name.endswith("/"):
            yield from (name + file for file in walk_files(directory / name, (*ancestors, resolved)))
        else:
            yield name


def list_directory(directory: Path) -> list[str]:
    """Return the sorted names in a directory, without hidden and system files. Directory names end in `/`.

    Args:
        directory: The directory to list.

    Raises:
        InputError: The directory is unreadable, or holds a dangling symbolic link.
    """
    names = []
    with (
        wrap_errors(f"Cannot list {directory}", "Make it readable, or move it out of the dataset.", OSError),
        os.scandir(directory) as entries,
    ):
        for entry in entries:
            if is_ignored_name(entry.name):
                continue
            if entry.is_symlink() and not Path(entry).exists():
                raise InputError(
                    f"{entry.path} is a symbolic link to {Path(entry).readlink()}, which does not exist. "
                    "Restore the target, or remove the link."
                )
            names.append(f"{entry.name}/" if entry.is_dir() else entry.name)
    return sorted(names)


def is_ignored_name(name: str) -> bool:
    """Return whether a file or directory is hidden, or was created by an operating system or a tool.

    Args:
        name: One component of a path.
    """
    return name.startswith(".") or name.lower() in _SYSTEM_NAMES


def get_suffix(path: str) -> str:
    """Return the lower-case extension of a path, with its dot.

    Args:
        path: A file path.
    """
    return os.path.splitext(path)[1].lower()  # noqa: PTH122 (runs for every file, and is far cheaper than a Path)


def get_image_suffixes() -> set[str]:
    """Return the extensions of all image formats. Undecodable ones are included, so that none is silently skipped."""
    return (Image.registered_extensions().keys() | _UNSUPPORTED_SUFFIXES | _HEIF_SUFFIXES) - _NON_IMAGE_SUFFIXES


def validate_image_formats(root: Path, images: Iterable[str]) -> None:
    """Raise `InputError` if Pillow has no decoder for the extension of an image.

    Args:
        root: The dataset's directory.
        images: Paths relative to `root`.
    """
    unsupported_suffixes = _UNSUPPORTED_SUFFIXES - Image.registered_extensions().keys()
    unsupported_images = [image for image in images if get_suffix(image) in unsupported_suffixes]
    if unsupported_images:
        raise InputError(
            f"Pillow cannot read the format of some images in {root}: {format_name_sample(unsupported_images)}. "
            "Convert them to JPEG or PNG, or remove them."
        )


def format_name_sample(names: Collection[str]) -> str:
    """Return the first few names and the count of the others, for a message.

    Args:
        names: The names to list.
    """
    sample = ", ".join(map(repr, islice(names, _SAMPLE_SIZE)))
    return f"{sample} and {len(names) - _SAMPLE_SIZE} more" if len(names) > _SAMPLE_SIZE else sample


def log_skipped(directory: Path, description: str, names: Collection[str]) -> None:
    """Log a warning that names the skipped entries of a dataset, if there are any.

    Args:
        directory: The directory that holds them.
        description: What they are, as a plural noun phrase.
        names: Their paths relative to `directory`.
    """
    if names:
        logger.warning(f"Skipped {description} in {directory}: {format_name_sample(names)}.")
