"""A model that learns task after task."""

import logging
import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import starmap
from pathlib import Path
from tempfile import TemporaryDirectory
from types import SimpleNamespace
from typing import Any, Self

import numpy as np
from transformers import TrainerCallback

from hf_cflat.continual.checkpoint_import import import_checkpoint
from hf_cflat.continual.config import ContinualConfig
from hf_cflat.continual.decoder_pool import DecoderPool
from hf_cflat.continual.editing import build_edit, execute_edit
from hf_cflat.continual.evaluation import evaluate_method, format_evaluation, relabel_test_images
from hf_cflat.continual.flatness import TaskFlatnessConfig, measure_task_flatness
from hf_cflat.continual.inference import Inference
from hf_cflat.continual.old_data import OLD_DATA_SETTINGS
from hf_cflat.continual.plan import plan_run
from hf_cflat.continual.prediction import ImageInput, classify_images
from hf_cflat.continual.resolve import resolve_config
from hf_cflat.continual.runner import execute_run
from hf_cflat.continual.saved_task import ForeignCheckpointError, SavedTask, get_hub_id, merge_settings
from hf_cflat.continual.setting_scopes import Scope, has_scope
from hf_cflat.continual.state import LearnerState, load_state, save_state
from hf_cflat.continual.trained_images import TrainedImages
from hf_cflat.continual.uploads import push_tasks
from hf_cflat.continual.view_loader import ViewLoader
from hf_cflat.data import Data, LabeledImages, Split, read_test, read_with_inherited_fallback
from hf_cflat.data.chunks import sample_classes
from hf_cflat.data.files import PathLike
from hf_cflat.data.images import MapJobs
from hf_cflat.distributed import propagate_rank_errors
from hf_cflat.errors import InputError, RegressionError
from hf_cflat.formats.results import LEARNER_NAME, TaskRecord
from hf_cflat.hub import HubRepo
from hf_cflat.methods import Method
from hf_cflat.methods.calibration import UnknownDetector
from hf_cflat.methods.damped_lda import DampedLDA
from hf_cflat.models import Classifier
from hf_cflat.trainer.signals import stop_on_signals
from hf_cflat.validation import COUNT, check_ranges

logger = logging.getLogger("hf_cflat")


class ContinualLearner:
    """Teaches a Hugging Face image model one task after another.

    Args:
        args: The model, the method, the rule and all other settings. `self.args` is the resolved copy once a run has
            been planned.
        callbacks: Passed to the trainer of every task.
    """

    def __init__(self, args: ContinualConfig, callbacks: Iterable[TrainerCallback] = ()) -> None:
        self.args = args
        self.callbacks = list(callbacks)
        self._state: LearnerState | None = None
        self._start: SavedTask | None = None
        """The task that `learn` continues: the loaded one, or the last one of a call that has finished."""
        self._can_train = True
        self._has_used_dataset = False
        self._old_datasets: dict[str, Data] = {}
        """The `regression_dataset` and the `reference_dataset`, where they are objects and not paths."""
        self._import_directory: TemporaryDirectory | None = None
        """Holds task 0 of a classifier that was trained elsewhere, for as long as the learner exists."""
        self._detector: tuple[object, UnknownDetector | None] = (None, None)
        """A `HeadFit`, and the detector that was built from it."""

    @classmethod
    def from_pretrained(cls, model_name_or_path: PathLike, revision: str | None = None, **settings: Any) -> Self:
        """Load a saved task, or an image classifier that was trained elsewhere, with its classes.

        Args:
            model_name_or_path: A task directory, a model directory or a Hub id.
            revision: A Hub repo's tag, such as "task-0". Default: its latest task.
            settings: Fields of `ContinualConfig`, such as `use_cpu=True`, which replace the saved ones.
        """
        import_directory = None
        try:
            task = SavedTask.open(model_name_or_path, revision=revision)
            settings = {"hub_model_id": get_hub_id(str(model_name_or_path))} | settings
        except ForeignCheckpointError:
            if revision:
                raise InputError(
                    f"revision applies only to a repo that hf-cflat pushed. Fetch {model_name_or_path} with "
                    "`hf download --revision`, and give its directory."
                ) from None
            import_directory = TemporaryDirectory()
            args = resolve_config(ContinualConfig(model_name_or_path=str(model_name_or_path), **settings))
            task = import_checkpoint(args, Path(import_directory.name, "task-0"))
        learner = cls(resolve_config(task.build_config(settings)))
        learner._import_directory = import_directory
        learner._state, learner._start, learner._can_train = load_state(learner.args, task), task, False
        return learner

    @property
    def method(self) -> Method:
        """The method, with its state after the latest task."""
        return self._get_state().method

    @property
    def model(self) -> Classifier:
        """The classifier after the latest task."""
        return self.method.model

    @property
    def history(self) -> list[TaskRecord]:
        """One record for each finished task."""
        return self._state.history if self._state else []

    def train(self, dataset: Data | None = None) -> dict[str, Any]:
        """Split a dataset into tasks, and learn them from the base model. An interrupted run in `output_dir` resumes.

        Args:
            dataset: A path, a Hub id, a `Dataset` or a `DatasetDict`. Default: `args.dataset_name`.

        Returns:
            The content of results.json.
        """
        if not self._can_train:
            raise InputError("train starts from the base model. Use learn to teach this one more.")
        if Path(self.args.model_name_or_path, LEARNER_NAME).is_file():
            logger.warning(f"train drops the classes of {self.args.model_name_or_path}. To keep them, use learn.")
        return self._run(self.args, dataset, None, {})

    def learn(self, dataset: Data | None = None, **settings: Any) -> dict[str, Any]:
        """Learn one more task from new data only. Classes are matched by name.

        Args:
            dataset: A path, a Hub id, a `Dataset` or a `DatasetDict`. Default: `dataset_name`.
            settings: Fields of `ContinualConfig`, such as `output_dir`, which replace the learner's own.
                `regression_dataset` and `reference_dataset` take the same types as `dataset`.

        Returns:
            The content of results.json.

        Raises:
            RegressionError: A task has exceeded `max_accuracy_drop`. The learner is back at the task before it.
        """
        old_datasets = dict(self._old_datasets)
        for name in settings.keys() & set(OLD_DATA_SETTINGS):
            old_datasets.pop(name, None)
            if not isinstance(settings[name], str | os.PathLike | None):
                old_datasets[name], settings[name] = settings[name], None
        start = self._get_start()
        return self._run(self._build_config(settings), dataset, start, old_datasets)

    def edit(
        self,
        output_dir: PathLike,
        remove: Sequence[str] = (),
        rename: Mapping[str, str] | None = None,
        merge: Mapping[str, Sequence[str]] | None = None,
    ) -> None:
        """Change the classes without training, and save the result as the next task. All changes apply at once.

        Args:
            output_dir: A new directory, or the run that ends with the learner's task.
            remove: The classes to remove.
            rename: The new name of each class to rename.
            merge: The classes to merge, by the name of their union, such as `{"owl": ["barn owl", "snowy owl"]}`.
        """
        start = self._get_start()
        edit = build_edit(start.class_names, remove, rename or {}, merge or {})
        args = resolve_config(self._build_config({"output_dir": output_dir}))
        self._state, self._start = execute_edit(args, start, edit)
        self.args, self._can_train = args, False

    def _get_start(self) -> SavedTask:
        if self._start is None:
            raise InputError("There is no task to continue. Call train first, or load a task with from_pretrained.")
        return self._start

    def _build_config(self, settings: Mapping[str, Any]) -> ContinualConfig:
        given = self.args.get_given_settings()
        if self._has_used_dataset:
            given = {name: value for name, value in given.items() if not has_scope(name, Scope.PER_DATASET)}
        return self._get_start().build_config(merge_settings(given, settings))

    def _run(
        self, config: ContinualConfig, dataset: Data | None, start: SavedTask | None, old_datasets: dict[str, Data]
    ) -> dict[str, Any]:
        with stop_on_signals(), DecoderPool(config) as pool:
            with propagate_rank_errors():
                plan, state = plan_run(config, dataset, start, old_datasets, pool.map)
            self._old_datasets = old_datasets
            self.args, self._state, self._can_train, self._has_used_dataset = plan.args, state, start is None, False
            try:
                results = execute_run(plan, state, pool, self.callbacks)
            except RegressionError:
                last_index = len(state.history) - 2
                if last_index >= plan.tasks[0].index:
                    self._start = SavedTask.read(plan.directory.get_task_directory(last_index).absolute())
                self._state, self._has_used_dataset = load_state(plan.args, self._start), True
                raise
            finally:
                if start:  # A later call of learn must resume this run, unless it gives the setting again.
                    plan.args.overwrite_output_dir = False
        directory = plan.directory.get_task_directory(len(state.history) - 1).absolute()
        with propagate_rank_errors():
            self._start, self._has_used_dataset = SavedTask.read(directory), True
        return results.to_dict()

    def evaluate(self, dataset: Data | None = None, max_samples_per_class: int | None = None) -> dict[str, Any]:
        """Score the model on a dataset's test split, or on all of a dataset without one.

        Args:
            dataset: A path, a Hub id, a `Dataset` or a `DatasetDict`. Default: `args.dataset_name`.
            max_samples_per_class: Score a seeded sample of this many images of each class.

        Returns:
            `accuracy`, `balanced_accuracy`, `top5_accuracy`, `task_accuracies`, `class_accuracies` and
            `calibration_error`. Classes are matched by name, and `skipped` counts the images of unknown classes.
        """
        with ViewLoader.open(self.args) as loader:
            split, images = self._read_test(dataset, TrainedImages.read(self._start).hashes, loader.pool.map)
            class_names = self.model.class_names
            skipped_count = int((images.labels < 0).sum())
            seed = self.args.class_order_seed
            rows = sample_classes(images.labels, range(len(class_names)), max_samples_per_class, seed)
            images, split = images.select(rows), split.select(rows)
            images.verify(class_names, split.content_hashes)
            rows_by_task = None
            if any(record.domains for record in self.history) and split.domains is not None:
                masks = (split.get_domain_mask(record.domains) & bool(record.domains) for record in self.history)
                rows_by_task = list(map(np.flatnonzero, masks))
            scores = evaluate_method(
                self.method, [Inference(self.model, images, self.args, loader=loader)], rows_by_task
            )
        return format_evaluation(scores, class_names, skipped_count)

    def flatness(self, dataset: Data | None = None, **settings: Any) -> dict[str, Any]:
        """Measure the sharpness, the Hessian's top eigenvalue and trace, and a slice of the loss landscape.

        Args:
            dataset: The images, selected as for `evaluate`.
            settings: Fields of `TaskFlatnessConfig`. `rho` and `seed` default to the learner's own.
        """
        config = replace(TaskFlatnessConfig(self.args.rho, self.args.seed), **settings)
        if self.args.world_size > 1:
            raise InputError("flatness runs in one process. Start it without a launcher.")
        _, images = self._read_test(dataset)
        return measure_task_flatness(self.model, images, config)

    def _read_test(
        self, dataset: Data | None, trained_hashes: np.ndarray | None = None, map_jobs: MapJobs = starmap
    ) -> tuple[Split, LabeledImages]:
        """Return the split, and its images with the model's labels. Those of an unknown class are negative."""
        class_names = self.model.class_names
        inherited = self._start.settings if self._start else {}
        split = read_with_inherited_fallback(
            partial(read_test, dataset, trained_hashes=trained_hashes, map_jobs=map_jobs), self.args, inherited
        )
        images = relabel_test_images(split, class_names, self.history)
        if not (images.labels >= 0).any():
            raise InputError(
                f"The model knows no class of this data, such as {split.class_names[0]!r}. "
                f"Use its class names, such as {class_names[0]!r}."
            )
        return split, images

    def predict(self, images: Iterable[ImageInput] | ImageInput, top_k: int | None = None) -> list[dict[str, Any]]:
        """Classify images, in fp32 as an unmodified `pipeline` does.

        Args:
            images: A PIL image or a path, or an iterable of them.
            top_k: Also list this many of the most probable classes, under the key `top_k`.

        Returns:
            For each image, its `label` and that label's probability, `score`. Also `is_unknown` and `unknown_score`,
            which are None unless `damped_lda` or `multilayer_lda` has statistics of all classes.
        """
        check_ranges(SimpleNamespace(top_k=top_k), top_k=COUNT)
        batch_size = self.args.per_device_eval_batch_size
        inputs = images if isinstance(images, Iterable) and not isinstance(images, str) else [images]
        predictions = []
        for prediction in classify_images(self.model, inputs, batch_size, self._get_detector(), top_k):
            if isinstance(prediction, InputError):
                raise prediction
            predictions.append(prediction)
        return predictions

    def _get_detector(self) -> UnknownDetector | None:
        """Build it once for each task, since that takes longer than the prediction of one image."""
        method = self.method
        if isinstance(method, DampedLDA) and self._detector[0] is not method.head_fit:
            self._detector = (
                method.head_fit,
                method.head_fit.build_unknown_detector(method.statistics.to(self.args.device)),
            )
        return self._detector[1]

    def save_pretrained(self, save_directory: PathLike, include_exemplars: bool = False) -> None:
        """Write a task directory: a transformers model, with the rule's, the method's and the learner's state.

        Args:
            save_directory: The directory to create. If it exists, it must be empty.
            include_exemplars: Whether to save the training images that a method with a memory needs to learn more.
        """
        state = self._get_state()
        if self._start:
            self._start.check_not_failed()
        with propagate_rank_errors():
            if self.args.process_index == 0:
                save_state(state, self.args, Path(save_directory).expanduser(), include_exemplars)

    def push_to_hub(self, repo_id: str, private: bool = True, include_exemplars: bool | None = None) -> None:
        """Upload the latest task as one commit with the tag `task-N`.

        Args:
            repo_id: The repo, such as "me/birds".
            private: False creates a public repo, or permits pushing to one.
            include_exemplars: Whether to upload the exemplars, which are training images. Default: only if the repo
                already has them.
        """
        with TemporaryDirectory() as directory:
            self.save_pretrained(Path(directory, "task"), include_exemplars=True)
            repo = HubRepo(repo_id, private, include_exemplars, self.args.hub_token)
            push_tasks(repo, [Path(directory, "task")], base_model=self.args.model_name_or_path)

    def _get_state(self) -> LearnerState:
        if self._state is None or not self._state.history:
            raise InputError("The learner has learned nothing yet. Call train, or load a task with from_pretrained.")
        if len(self._state.history) < len(self._state.method.model.task_sizes):
            raise InputError(
                "The learner stopped inside a task. Repeat that call, or load a task with from_pretrained."
            )
        return self._state
