"""Training of every cell with every seed. Processes with the same output directory divide the runs among them."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

from accelerate.utils.memory import clear_device_cache
from filelock import FileLock, Timeout

import hf_cflat
from hf_cflat.atomic import wrap_save_errors
from hf_cflat.continual.learner import ContinualLearner
from hf_cflat.continual.run_directory import RunDirectory
from hf_cflat.errors import InputError, add_error_context, wrap_errors
from hf_cflat.optim import NonFiniteGradient
from hf_cflat.study.cell import Cell
from hf_cflat.study.plan import StudyPlan
from hf_cflat.study.results import STUDY_NAME, RunRecord, StudyRecord, extract_metrics, get_release_series

# Exists in a run's directory from just before its metrics are recorded until its models are deleted.
_DELETION_MARKER_NAME = ".drop-models"

logger = logging.getLogger("hf_cflat")


class _Job(NamedTuple):
    cell: Cell
    seed: int

    def __str__(self) -> str:
        return f"{self.cell.id}, seed {self.seed}"

    def is_recorded(self, record: StudyRecord) -> bool:
        key = self.cell.id.key
        return any(run.seed == self.seed and run.key == key for run in record.runs)


class StudyRunner:
    """Trains the runs of a study, and records each in study.json.

    Args:
        plan: The study's cells.
        output_directory: The directory of study.json and of the runs.
    """

    def __init__(self, plan: StudyPlan, output_directory: Path) -> None:
        self.plan = plan
        self.output_directory = output_directory
        self._record_path = output_directory / STUDY_NAME
        self._runs_directory = output_directory / "runs"

    def train_pending_runs(self) -> int:
        """Train the runs that have no record and that no other process has locked.

        Returns:
            The number of runs that other processes have yet to finish.

        Raises:
            InputError: The directory holds runs with other axes, settings or defaults.
        """
        self._load_record()
        with wrap_errors(f"Cannot write to {self.output_directory}", "Choose another output_dir.", OSError):
            self._runs_directory.mkdir(parents=True, exist_ok=True)
        with self._lock_record() as record:
            record.save(self._record_path)
        self._run_jobs(self._list_tuning_jobs(), "Tuning run")
        # The process that finishes the last tuning run sees the selected joint baselines here.
        self._run_jobs(self._list_final_jobs(self._load_record()), "Run")
        return self._count_pending_jobs(self._load_record())

    def _list_tuning_jobs(self) -> list[_Job]:
        return [_Job(cell, self.plan.header.seeds[0]) for cell in self.plan.cells if cell.id.tuning]

    def _list_final_jobs(self, record: StudyRecord) -> list[_Job]:
        """Return the jobs seed by seed, so that the runs of an unfinished study are paired."""
        cells = [
            cell
            for cell in self.plan.cells
            if cell.id.joint is None or cell.id == record.select_joint_candidate(cell.id.labels)
        ]
        return [_Job(cell, seed) for seed in record.seeds for cell in cells]

    def _count_pending_jobs(self, record: StudyRecord) -> int:
        return sum(not job.is_recorded(record) for job in (*self._list_tuning_jobs(), *self._list_final_jobs(record)))

    def _run_jobs(self, jobs: list[_Job], title: str) -> None:
        record = self._load_record()
        for number, job in enumerate(jobs, 1):
            directory = self._runs_directory / job.cell.get_directory_name(job.seed)
            if job.is_recorded(record) and not (directory / _DELETION_MARKER_NAME).exists():
                continue
            with suppress(Timeout), FileLock(self._runs_directory / f".{directory.name}.lock", blocking=False):
                record = self._load_record()
                if not job.is_recorded(record):
                    logger.info(f"{title} {number} of {len(jobs)}: {job}.")
                    self._record_run(self._train_job(job, directory), directory)
                    clear_device_cache(garbage_collection=True)
                self._delete_marked_models(directory)

    def _train_job(self, job: _Job, directory: Path) -> RunRecord:
        outcome: dict[str, Any]
        try:
            with add_error_context(str(job)):
                outcome = extract_metrics(ContinualLearner(job.cell.create_config(job.seed, directory)).train())
        except NonFiniteGradient as error:
            logger.warning(f"{job} has diverged, and the study continues. {error}")
            outcome = {"diverged": True}
        cell_id = job.cell.id.model_dump()
        return RunRecord(**cell_id, seed=job.seed, digest=job.cell.digest, release=hf_cflat.__version__, **outcome)

    def _record_run(self, run: RunRecord, directory: Path) -> None:
        if not self.plan.keep_models:
            with wrap_save_errors(directory):
                (directory / _DELETION_MARKER_NAME).touch()
        with self._lock_record() as record:
            record.model_copy(update={"runs": [*record.runs, run]}).save(self._record_path)

    def _delete_marked_models(self, directory: Path) -> None:
        """Delete a run's models if it has the marker. A run that finished under keep_models has none."""
        marker = directory / _DELETION_MARKER_NAME
        if marker.exists():
            if not self.plan.keep_models:
                RunDirectory(directory).delete_models()
            marker.unlink()

    @contextmanager
    def _lock_record(self) -> Iterator[StudyRecord]:
        with FileLock(self._runs_directory / f".{STUDY_NAME}.lock"):
            yield self._load_record()

    def _load_record(self) -> StudyRecord:
        """Return the plan's header with the recorded runs, after checking that they belong to this study."""
        runs = StudyRecord.load(self._record_path).runs if self._record_path.exists() else []
        record = self.plan.header.model_copy(update={"runs": runs})
        self._check_releases(record)
        digests = {cell.id.key: cell.digest for cell in self.plan.cells}
        for run in runs:
            if run.joint is None and run.labels.keys() != record.axes.keys():
                raise InputError(
                    f"{self._record_path} holds a study with the axes {', '.join(run.labels)}, not "
                    f"{', '.join(record.axes)}. Choose another output_dir, or restore those axes."
                )
            if digests.get(run.key, run.digest) != run.digest:
                raise InputError(
                    f"{self._record_path} holds runs of {run} with other settings, data or model than it has now. "
                    "Restore them, choose another output_dir, or delete those runs' lines to repeat them."
                )
        return record

    def _check_releases(self, record: StudyRecord) -> None:
        """Reject adding runs to those of a release with other defaults, which a digest does not cover."""
        series = get_release_series(hf_cflat.__version__)
        other_runs = [run for run in record.runs if run.release is None or get_release_series(run.release) != series]
        if other_runs and self._count_pending_jobs(record):
            raise InputError(
                f"{self._record_path} holds runs of hf_cflat {other_runs[0].release or '0.5.0 or earlier'}, whose "
                f"defaults differ from those of {hf_cflat.__version__}. Choose another output_dir to repeat the "
                "study, or add runs with the release that began it."
            )
