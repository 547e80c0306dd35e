"""The manifest that tells a complete checkpoint from a corrupt one."""

import json
import logging
from pathlib import Path

from pydantic import BaseModel
from transformers.trainer import FSDP_MODEL_NAME, OPTIMIZER_NAME, SCHEDULER_NAME, TRAINER_STATE_NAME
from transformers.trainer_utils import PREFIX_CHECKPOINT_DIR

from hf_cflat.errors import InputError
from hf_cflat.serialization import RULE_STATE_NAME, compute_checksum, read_json, write_json

MANIFEST_NAME = "cflat_manifest.json"

logger = logging.getLogger("hf_cflat")


class _Manifest(BaseModel):
    """Both fields are keyed by a file's relative path. Format version 2 has no checksums, and version 1 no manifest."""

    sizes: dict[str, int] = {}
    checksums: dict[str, str] = {}


def write_manifest(checkpoint: Path) -> None:
    """Record the size and the checksum of every file.

    Args:
        checkpoint: A completely written checkpoint directory.
    """
    manifest = _Manifest()
    for path in sorted(checkpoint.rglob("*")):
        if path.is_file():
            name = path.relative_to(checkpoint).as_posix()
            manifest.sizes[name] = path.stat().st_size
            manifest.checksums[name] = compute_checksum(path)
    write_json(checkpoint / MANIFEST_NAME, manifest.model_dump())


def find_checkpoint_error(checkpoint: Path) -> str | None:
    """Return why training cannot resume, or None. The upstream loader ignores a missing optimizer or RNG state.

    Args:
        checkpoint: The checkpoint directory.
    """
    required_names = [RULE_STATE_NAME, SCHEDULER_NAME, TRAINER_STATE_NAME]
    manifest = _Manifest()
    try:
        if (checkpoint / MANIFEST_NAME).exists():
            manifest = _Manifest.model_validate(read_json(checkpoint / MANIFEST_NAME))
        else:
            # Without a manifest, the trainer's state is the last file written.
            json.loads((checkpoint / TRAINER_STATE_NAME).read_bytes())
            required_names.append(OPTIMIZER_NAME)
    except (OSError, ValueError):
        return f"its {MANIFEST_NAME} or {TRAINER_STATE_NAME} is missing or unreadable"
    for name in dict.fromkeys([*required_names, *manifest.sizes]):
        path = checkpoint / name
        if not path.is_file():
            return f"it has no {name}"
        if path.suffix == ".md":  # A model card holds no training state, and users edit it.
            continue
        if name in manifest.sizes and path.stat().st_size != manifest.sizes[name]:
            return f"its {name} has {path.stat().st_size} bytes, not {manifest.sizes[name]}"
        if name in manifest.checksums and compute_checksum(path) != manifest.checksums[name]:
            return f"its {name} does not match its checksum"
    return None


def find_latest_checkpoint(directory: Path) -> Path | None:
    """Return the valid checkpoint with the most steps, if any, and log each later one that is corrupt.

    Args:
        directory: The trainer's output directory.
    """
    for checkpoint in _list_checkpoints(directory):
        error = find_checkpoint_error(checkpoint)
        if error is None:
            return checkpoint
        logger.warning(f"Skipping {checkpoint}, because {error}.")
    return None


def resolve_checkpoint(resume_from_checkpoint: str | bool, output_dir: str) -> str:
    """Return the path of the checkpoint to resume from.

    Args:
        resume_from_checkpoint: A path, or True for the latest valid checkpoint.
        output_dir: The trainer's output directory.

    Raises:
        InputError: The checkpoint is missing or corrupt.
    """
    if resume_from_checkpoint is True:
        checkpoint = find_latest_checkpoint(Path(output_dir))
        if checkpoint is not None:
            return str(checkpoint)
        corrupt_checkpoints = _list_checkpoints(Path(output_dir))
        if not corrupt_checkpoints:
            raise InputError(f"{output_dir} holds no checkpoint. Omit resume_from_checkpoint to start from step 0.")
        checkpoint = corrupt_checkpoints[0]
    else:
        checkpoint = Path(str(resume_from_checkpoint))
    error = find_checkpoint_error(checkpoint)
    if error is not None:
        raise InputError(
            f"Cannot resume from {checkpoint}, because {error}. "
            "Resume from a complete checkpoint, or load this one's weights with from_pretrained and start from step 0."
        )
    return str(checkpoint)


def validate_checkpoint_sharding(checkpoint: Path, uses_fsdp: bool) -> None:
    """Reject a checkpoint saved with another `fsdp` setting, since FSDP has its own layout of the optimizer state.

    Args:
        checkpoint: The checkpoint directory.
        uses_fsdp: Whether the resuming trainer uses FSDP.

    Raises:
        InputError: The settings differ.
    """
    if any(checkpoint.glob(f"{FSDP_MODEL_NAME}*")) != uses_fsdp:
        state = "off" if uses_fsdp else "on"
        raise InputError(f"{checkpoint} was saved with fsdp {state}. Turn fsdp {state} to continue from it.")


def _list_checkpoints(directory: Path) -> list[Path]:
    """Return the checkpoint directories, latest first."""
    steps = {path: path.name.rpartition("-")[2] for path in directory.glob(f"{PREFIX_CHECKPOINT_DIR}-*")}
    return sorted((path for path in steps if steps[path].isdecimal()), key=lambda path: -int(steps[path]))
