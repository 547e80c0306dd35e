"""Listing and cached extraction of zip and tar archives."""

import hashlib
import re
import shutil
import tarfile
import zipfile
import zlib
from contextlib import AbstractContextManager
from pathlib import Path

import datasets
from filelock import FileLock

from hf_cflat.errors import wrap_errors

ARCHIVE_SUFFIX = re.compile(r"\.(zip|tar|tgz|tar\.(gz|bz2|xz))$", re.IGNORECASE)
UNSUPPORTED_ARCHIVE_SUFFIXES = (".rar", ".7z", ".zst")
# RuntimeError is an encrypted member or an unknown compression method.
_ARCHIVE_ERRORS = (OSError, EOFError, RuntimeError, UnicodeError, zipfile.BadZipFile, tarfile.TarError, zlib.error)


def list_archive(archive: Path) -> list[str]:
    """Return the paths of the files in an archive, as it stores them.

    Args:
        archive: A zip or tar file.
    """
    with _wrap_archive_errors(archive), _open_archive(archive) as opened:
        if isinstance(opened, zipfile.ZipFile):
            return [name for name in opened.namelist() if not name.endswith(("/", "\\"))]
        return [member.name for member in opened if member.isfile()]


def extract_archive(archive: Path) -> Path:
    """Extract an archive to the cache of `datasets`, once for each version of the file, and return the directory.

    Args:
        archive: A zip or tar file.
    """
    with _wrap_archive_errors(archive):
        status = archive.stat()
        key = hashlib.sha256(repr([archive.resolve(), status.st_size, status.st_mtime_ns]).encode()).hexdigest()
        directory = Path(datasets.config.EXTRACTED_DATASETS_PATH).absolute() / key
        directory.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(directory.with_suffix(".lock")):
            if not directory.is_dir():
                staging_directory = directory.with_suffix(".incomplete")
                shutil.rmtree(staging_directory, ignore_errors=True)
                staging_directory.mkdir()
                _extract_members(archive, staging_directory)
                staging_directory.rename(directory)
    return directory


def _extract_members(archive: Path, directory: Path) -> None:
    with _open_archive(archive) as opened:
        if isinstance(opened, tarfile.TarFile):
            opened.extractall(directory, filter="data")
            return
        for member in opened.infolist():
            member.filename = member.filename.replace("\\", "/")  # Windows PowerShell stores backslashes.
            opened.extract(member, directory)


def _open_archive(archive: Path) -> zipfile.ZipFile | tarfile.TarFile:
    if archive.suffix.lower() == ".zip":
        return zipfile.ZipFile(archive, metadata_encoding="utf-8")  # macOS stores UTF-8 without setting the flag.
    return tarfile.open(archive)


def _wrap_archive_errors(archive: Path) -> AbstractContextManager[None]:
    return wrap_errors(f"Cannot extract {archive}", "Extract it yourself, or remove it.", *_ARCHIVE_ERRORS)
