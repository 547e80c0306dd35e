"""Atomic saves, permissions, checksums and format versions."""

import json
import os
import stat

import pytest
import torch

from hf_cflat.atomic import create_directory_atomically, write_bytes
from hf_cflat.errors import InputError, SaveError
from hf_cflat.serialization import (
    FORMAT_VERSION,
    compute_checksum,
    read_json,
    read_versioned_json,
    write_json,
    write_tensors,
)


@pytest.mark.parametrize(
    ("umask", "file_mode", "directory_mode"), [(0o022, 0o644, 0o755), (0o002, 0o664, 0o775), (0o077, 0o600, 0o700)]
)
def test_saved_files_follow_the_umask(tmp_path, umask, file_mode, directory_mode):
    previous_umask = os.umask(umask)
    try:
        with create_directory_atomically(tmp_path / "task") as directory:
            (directory / "nested").mkdir(mode=0o700)
            write_tensors(directory / "nested/weights.safetensors", {"weight": torch.ones(1)})
        write_json(tmp_path / "results.json", {})
    finally:
        os.umask(previous_umask)
    modes = {path.name: stat.S_IMODE(path.stat().st_mode) for path in tmp_path.rglob("*")}
    expected = dict.fromkeys(["task", "nested"], directory_mode)
    assert modes == expected | dict.fromkeys(["weights.safetensors", "results.json"], file_mode)


def test_a_failed_write_leaves_no_directory(tmp_path):
    with pytest.raises(SaveError, match="No space left"), create_directory_atomically(tmp_path / "task") as directory:
        write_bytes(directory / "first", b"complete")
        raise OSError("No space left on device")
    assert list(tmp_path.iterdir()) == []


def test_checksum_is_sha256(tmp_path):
    (tmp_path / "file").write_bytes(b"abc")
    # The test vector of FIPS 180-2.
    assert compute_checksum(tmp_path / "file") == "ba7816bf8f01cfea414140de5dae2223b00361a396177a9cb410ff61f20015ad"
    with pytest.raises(InputError, match=r"Cannot read .*missing"):
        compute_checksum(tmp_path / "missing")


def test_only_later_format_versions_are_rejected(tmp_path):
    path = tmp_path / "file.json"
    for version in range(1, FORMAT_VERSION + 1):
        path.write_text(json.dumps({"format_version": version, "key": 1}))
        assert read_versioned_json(path) == ({"key": 1}, version)
    path.write_text(json.dumps({"format_version": FORMAT_VERSION + 1}))
    with pytest.raises(InputError, match="Upgrade hf_cflat"):
        read_json(path)
