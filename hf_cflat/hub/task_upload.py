"""Everything that the push of one task needs, as plain data."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from hf_cflat.formats.results import Results, TaskRecord


@dataclass(frozen=True)
class TaskUpload:
    """The files and the model card's content of one saved task.

    Args:
        files: The files that are always uploaded, as a path or as content, by name in the repository.
        exemplar_files: The method's files of training images, by name. They need not exist.
        settings: The task's portable settings.
        history: The records of this task and all earlier ones.
        results: The summary of `history`.
        base_model_id: The base model's Hub id, if it has one.
        base_model_directory: The base model's directory, if it is local. Only the license in its card is uploaded.
        exemplars_have_metadata: Whether the exemplars are original files, as before format version 3.
        is_transformers_native: Whether transformers loads the model without hf_cflat.
    """

    files: dict[str, Path | bytes]
    exemplar_files: dict[str, Path]
    settings: dict[str, Any]
    history: list[TaskRecord]
    results: Results
    base_model_id: str | None = None
    base_model_directory: Path | None = None
    exemplars_have_metadata: bool = False
    is_transformers_native: bool = True

    @property
    def tag(self) -> str:
        """The task's tag in the repository."""
        return f"task-{len(self.history) - 1}"

    def count_bytes(self) -> int:
        """Return the total size of the files on disk."""
        sources = [*self.files.values(), *self.exemplar_files.values()]
        return sum(source.stat().st_size for source in sources if isinstance(source, Path) and source.is_file())
