"""Reading and writing the package's JSON and safetensors files. Each carries a format version, and none is a pickle."""

import hashlib
import json
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from safetensors import SafetensorError, safe_open

from hf_cflat.atomic import write_bytes
from hf_cflat.errors import InputError, wrap_errors

if TYPE_CHECKING:
    from torch import Tensor

FORMAT_VERSION = 7
READABLE_VERSIONS = (1, 2, 3, 4, 5, 6, 7)
"""`hf_cflat.formats.migrations` converts the content of earlier versions."""
RULE_STATE_NAME = "cflat_state.safetensors"
_READ_ERROR_FIX = "Restore the file, or remove the directory that contains it to go back to an earlier save."


def write_tensors(path: Path, tensors: Mapping[str, "Tensor"]) -> None:
    """Write a safetensors file with the format version in its metadata. The write is not atomic.

    Args:
        path: The file, usually inside a directory from `create_directory_atomically`.
        tensors: The tensors, by name.
    """
    from safetensors.torch import save_file  # It imports torch, which the JSON files do not need.

    contiguous = {name: tensor.contiguous() for name, tensor in tensors.items()}
    save_file(contiguous, path, metadata={"format_version": str(FORMAT_VERSION)})


def read_tensors(path: Path) -> dict[str, "Tensor"]:
    """Return the tensors of a file from `write_tensors`, on the CPU.

    Args:
        path: The file.

    Raises:
        InputError: The file is missing or corrupt, or has an unsupported format version.
    """
    read_format_version(path)
    with wrap_errors(f"Cannot read {path}", _READ_ERROR_FIX, OSError, SafetensorError), safe_open(path, "pt") as file:
        # Copies: BLAS rounds differently at the unaligned addresses of a mapped file, and a resume must be bit-equal.
        return {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118


def read_format_version(path: Path) -> int:
    """Return the format version of a file from `write_tensors`.

    Args:
        path: The file.

    Raises:
        InputError: The file is missing or corrupt, or has an unsupported format version.
    """
    with wrap_errors(f"Cannot read {path}", _READ_ERROR_FIX, OSError, SafetensorError), safe_open(path, "pt") as file:
        return _parse_version(path, (file.metadata() or {}).get("format_version"))


def serialize_json(content: Mapping[str, Any]) -> bytes:
    """Return UTF-8 JSON with the key `format_version` first.

    Args:
        content: The other keys and their JSON-serializable values.
    """
    text = json.dumps({"format_version": FORMAT_VERSION, **content}, indent=2, ensure_ascii=False)
    return f"{text}\n".encode()


def write_json(path: Path, content: Mapping[str, Any]) -> None:
    """Write a JSON file with the format version, atomically.

    Args:
        path: The file.
        content: The keys and their JSON-serializable values.

    Raises:
        SaveError: The write failed.
    """
    write_bytes(path, serialize_json(content))


def read_json(path: Path) -> dict[str, Any]:
    """Return the content of a file from `write_json`, without its format version.

    Args:
        path: The file.

    Raises:
        InputError: The file is missing, is not a JSON object, or has an unsupported format version.
    """
    return read_versioned_json(path)[0]


def read_versioned_json(path: Path) -> tuple[dict[str, Any], int]:
    """Return the content of a file from `write_json` without its format version, and that version.

    Args:
        path: The file.

    Raises:
        InputError: The file is missing, is not a JSON object, or has an unsupported format version.
    """
    with wrap_errors(f"Cannot read {path}", _READ_ERROR_FIX, OSError, ValueError, TypeError):
        content = {**json.loads(path.read_bytes())}
    version = _parse_version(path, content.pop("format_version", None))
    return content, version


def compute_checksum(path: Path) -> str:
    """Return the SHA-256 digest of a file, in hexadecimal.

    Args:
        path: The file.

    Raises:
        InputError: The file cannot be read.
    """
    with wrap_errors(f"Cannot read {path}", _READ_ERROR_FIX, OSError), path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def check_readable(path: Path) -> Path:
    """Return `path` if the file exists and, where its suffix is `.json` or `.safetensors`, parses as that format.

    Args:
        path: The file.

    Raises:
        InputError: The file is missing, truncated or malformed.
    """
    with wrap_errors(f"Cannot read {path}", _READ_ERROR_FIX, OSError, ValueError, SafetensorError):
        if path.suffix == ".json":
            json.loads(path.read_bytes())
        elif path.suffix == ".safetensors":
            safe_open(path, "pt")
        else:
            path.stat()
    return path


def _parse_version(path: Path, version: object) -> int:
    if str(version) not in map(str, READABLE_VERSIONS):
        raise InputError(
            f"{path} has format version {version}, and this hf_cflat reads up to version {FORMAT_VERSION}. "
            "Upgrade hf_cflat if a later release wrote it."
        )
    return int(str(version))
