"""The stored state of `damped_lda`, and the head that it determines."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

from torch import Tensor

from hf_cflat.formats.migrations import migrate_lda_statistics
from hf_cflat.methods.calibration import Calibration, UnknownDetector
from hf_cflat.methods.class_statistics import ClassStatistics, HeadWeights
from hf_cflat.methods.extension import Extension
from hf_cflat.serialization import read_tensors, write_tensors

STATISTICS_NAME = "lda_statistics.safetensors"


@dataclass(frozen=True)
class HeadFit:
    """What the head depends on besides the class statistics. At most one field is set.

    Args:
        calibration: Set once a class has had two images. Format version 3 did not store it.
        extension: Set for a classifier that was trained elsewhere, once it has learned a task.
    """

    calibration: Calibration | None = None
    extension: Extension | None = None

    def update(
        self,
        head: HeadWeights,
        statistics: ClassStatistics,
        sample: tuple[Tensor, Tensor],
        is_validation: Tensor | None,
        reference: Tensor | None,
    ) -> Self:
        """Return the fit after a task.

        Args:
            head: The current head.
            statistics: The statistics with the task's images.
            sample: The features and the labels of a sample of those images.
            is_validation: See `Calibration.fit`.
            reference: See `Extension.fit`.
        """
        if statistics.original_count:
            return replace(self, extension=(self.extension or Extension()).fit(head, statistics, *sample, reference))
        return type(self)(Calibration.fit(statistics, *sample, is_validation, self.calibration))

    def solve_head(self, head: HeadWeights, statistics: ClassStatistics, task_sizes: Sequence[int] = ()) -> HeadWeights:
        """Return the calibrated head.

        Args:
            head: The current head, whose rows for an extended checkpoint's own classes are kept.
            statistics: The statistics that `update` was given, or an edit of them.
            task_sizes: See `Extension.solve_head`.
        """
        if self.extension and statistics.original_count:
            return self.extension.solve_head(head, statistics, task_sizes)
        if self.calibration is None:
            return statistics.solve_head(statistics.estimate_shrinkage())
        weight, bias = statistics.solve_head(float(self.calibration.shrinkage))
        return weight / self.calibration.temperature, bias / self.calibration.temperature

    def build_unknown_detector(self, statistics: ClassStatistics) -> UnknownDetector | None:
        """Return the detector, or None if there is no calibration.

        Args:
            statistics: The class statistics, on the device to compute on.
        """
        return UnknownDetector(statistics, self.calibration) if self.calibration else None


def write_lda_state(directory: Path, statistics: ClassStatistics, fit: HeadFit) -> None:
    """Write `STATISTICS_NAME`.

    Args:
        directory: The task directory.
        statistics: The class statistics.
        fit: The rest of the state. Its tensors get the name of their field as a prefix.
    """
    parts = {prefix: vars(part) for prefix, part in vars(fit).items() if part}
    tensors = {f"{prefix}.{name}": tensor for prefix, part in parts.items() for name, tensor in part.items()}
    write_tensors(directory / STATISTICS_NAME, vars(statistics) | tensors)


def read_lda_state(directory: Path) -> tuple[ClassStatistics, HeadFit]:
    """Read what `write_lda_state` wrote.

    Args:
        directory: The task directory.
    """
    parts: dict[str, dict[str, Tensor]] = {}
    for key, tensor in read_tensors(directory / STATISTICS_NAME).items():
        prefix, _, name = key.rpartition(".")
        parts.setdefault(prefix, {})[name] = tensor
    calibration = Calibration(**parts["calibration"]) if "calibration" in parts else None
    extension = Extension(**parts["extension"]) if "extension" in parts else None
    return ClassStatistics(**migrate_lda_statistics(parts[""])), HeadFit(calibration, extension)
