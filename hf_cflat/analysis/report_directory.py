"""Replacing a report in a directory that may also hold the user's files."""

import json
from collections.abc import Mapping
from hashlib import sha256
from pathlib import Path

from hf_cflat.atomic import write_bytes
from hf_cflat.errors import InputError, wrap_errors
from hf_cflat.formats.base import StoredModel, parse_model
from hf_cflat.serialization import write_json

_MANIFEST_NAME = ".hf-cflat-report.json"
_FIX = "Move it, or pass another --output_dir."


class _Manifest(StoredModel):
    """The digest of each file that the last report wrote, by name."""

    sha256: dict[str, str]


def replace_files(directory: Path, files: Mapping[str, bytes]) -> None:
    """Write `files` and delete those of the earlier report. Other files, and edited ones, are left unchanged.

    Args:
        directory: The report's directory. It is created if necessary.
        files: The content of each file, by name.

    Raises:
        InputError: If the directory is not writable, or another file has one of the names. Nothing is then changed.
    """
    with wrap_errors(f"Cannot write the report in {directory}", "Pass another --output_dir.", OSError):
        directory.mkdir(parents=True, exist_ok=True)
        existing_paths = sorted(directory.iterdir())
        digests = _read_digests(directory / _MANIFEST_NAME)
        report_paths = [
            path for path in existing_paths if path.name in digests and _has_digest(path, digests[path.name])
        ]
        for path in existing_paths:
            if path.name in files and path not in report_paths:
                raise InputError(f"{path} exists, and no report wrote it or it was edited since. {_FIX}")
        for path in report_paths:
            path.unlink()
        # The manifest is written first and each file atomically, so the next report can clean up an interrupted one.
        manifest = _Manifest(sha256={name: sha256(content).hexdigest() for name, content in files.items()})
        write_json(directory / _MANIFEST_NAME, manifest.model_dump())
        for name, content in files.items():
            write_bytes(directory / name, content)


def _read_digests(manifest_path: Path) -> dict[str, str]:
    if not manifest_path.exists():
        return {}
    with wrap_errors(f"Cannot read {manifest_path}", _FIX, ValueError):
        return parse_model(_Manifest, json.loads(manifest_path.read_bytes())).sha256


def _has_digest(path: Path, digest: str) -> bool:
    return path.is_file() and not path.is_symlink() and sha256(path.read_bytes()).hexdigest() == digest
