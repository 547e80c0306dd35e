"""Atomic saves: a kill, a power failure or a full disk never leaves a partial file or directory at the target path."""

import os
import shutil
import stat
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from uuid import uuid4

from safetensors import SafetensorError

from hf_cflat.errors import InputError, SaveError, wrap_errors


def wrap_save_errors(path: Path) -> AbstractContextManager[None]:
    """Return a context that converts a failed write into a one-line `SaveError`.

    Args:
        path: The file or directory that the block writes, for the message.
    """
    fix = "Earlier saves are intact. Check that the disk has free space, then run again."
    # torch and safetensors raise their own exception types for a full disk.
    return wrap_errors(f"Cannot save {path}", fix, OSError, RuntimeError, SafetensorError, raises=SaveError)


def apply_umask(path: Path) -> None:
    """Set the permissions that a newly created file or directory would get. safetensors always writes mode 0600.

    Args:
        path: A file, or a directory, whose contents are included.
    """
    # os.umask can be read only by setting it, which is not thread-safe, and it ignores default ACLs.
    probe = path.parent / f".umask-{uuid4().hex}"
    probe.mkdir()
    directory_mode = stat.S_IMODE(probe.stat().st_mode)
    probe.rmdir()
    for entry in (path, *path.rglob("*")):
        mode = directory_mode if entry.is_dir() else directory_mode & 0o666
        # Only where a permission is missing: file systems without permissions may reject chmod.
        if not entry.is_symlink() and mode & ~entry.stat().st_mode:
            entry.chmod(mode)


def rename_atomically(temporary_path: Path, path: Path) -> None:
    """Apply the umask to a file or directory, flush it to disk, and rename it.

    Args:
        temporary_path: The completely written file or directory.
        path: Its final path, on the same file system.
    """
    apply_umask(temporary_path)
    for entry in (*temporary_path.rglob("*"), temporary_path):
        _flush_to_disk(entry)
    temporary_path.replace(path)
    _flush_to_disk(path.parent)


def write_bytes(path: Path, content: bytes) -> None:
    """Create or replace a file atomically.

    Args:
        path: The file.
        content: Its new content.

    Raises:
        SaveError: The write failed. An existing file is unchanged.
    """
    temporary_path = _get_temporary_path(path)
    with wrap_save_errors(path):
        temporary_path.write_bytes(content)
        rename_atomically(temporary_path, path)


@contextmanager
def create_directory_atomically(path: Path) -> Iterator[Path]:
    """Yield a temporary directory, and rename it to `path` if the block succeeds.

    Args:
        path: The directory to create. It must be missing or empty.

    Raises:
        InputError: `path` is a file or a non-empty directory.
        SaveError: A write failed. `path` is unchanged.
    """
    if path.exists() and (path.is_file() or any(path.iterdir())):
        raise InputError(f"{path} exists and is not empty. Choose another directory.")
    temporary_path = _get_temporary_path(path.absolute())
    shutil.rmtree(temporary_path, ignore_errors=True)
    try:
        with wrap_save_errors(path):
            temporary_path.mkdir(parents=True)
            yield temporary_path
            rename_atomically(temporary_path, path)
    finally:
        shutil.rmtree(temporary_path, ignore_errors=True)


def delete_atomically(path: Path) -> None:
    """Delete a file, or a directory with its content. A symbolic link is deleted, and its target is not.

    Args:
        path: The file or directory.
    """
    if path.is_symlink() or not path.is_dir():
        path.unlink(missing_ok=True)
        return
    temporary_path = _get_temporary_path(path)
    shutil.rmtree(temporary_path, ignore_errors=True)
    shutil.rmtree(path.replace(temporary_path))


def _get_temporary_path(path: Path) -> Path:
    return path.with_name(f".{path.name}.partial")


def _flush_to_disk(path: Path) -> None:
    try:
        descriptor = os.open(path, os.O_RDONLY if path.is_dir() else os.O_RDWR)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
    except OSError:
        # Windows and some network file systems cannot flush a directory.
        if not path.is_dir():
            raise
