"""The workloads of each part of the benchmark."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

from hf_cflat.continual.config import DEFAULT_EPOCH_COUNT
from hf_cflat.methods import METHODS
from hf_cflat.optim import RULES
from scripts.benchmark import commands, default_run, feeding, inference, passes, runs, steps
from scripts.benchmark.offline import DINOV2_SMALL, RESNET_50, TIMM_VIT
from scripts.benchmark.workload import Row, Workload

CLASS_COUNT = 40
"""The most classes that a workload uses."""
HEADERS = {
    "steps": steps.HEADER,
    "inference": inference.HEADER,
    "default-run": default_run.HEADER,
    "passes": passes.HEADER,
    "runs": runs.HEADER,
    "feeding": feeding.HEADER,
    "commands": commands.HEADER,
}

_MODEL_IDS = {
    "ViT-B/16": TIMM_VIT.format("base"),
    "ViT-S/16": TIMM_VIT.format("small"),
    "ViT-Ti/16": TIMM_VIT.format("tiny"),
    "DINOv2-S": DINOV2_SMALL,
    "ResNet-50": RESNET_50,
    "ResNet-32": "scratch:resnet32",
}
_MAIN_PARTICIPANTS = (steps.UPSTREAM, "trainer:turbo", "infty:cflat")
_DEFAULT_METHOD = "learner:damped_lda"
_ACCELERATOR_SCALE = 16
_TEST_IMAGES_PER_CLASS = 40
_TEN_TASK_METHODS = ("icarl", "ease", "memo", "ranpac")


class Job(NamedTuple):
    """A workload, and the function that measures it.

    Args:
        workload: The argument of `measure`.
        measure: Yields the rows of the table.
    """

    workload: Workload
    measure: Callable[[Workload], Iterator[Row]]


@dataclass(frozen=True)
class Suite:
    """Creates the jobs of each part.

    Args:
        is_accelerator: Whether to use the larger batches and datasets that saturate an accelerator.
        data_settings: The settings that select the dataset.
        large_image_directory: The directory that `feeding.write_large_images` fills.
        batch_size: If given, replaces every workload's batch size.
        image_size: If given, replaces every workload's image size.
        turn_count: If given, replaces every workload's number of turns.
        participants: If given, replaces the participants of the `steps` part, besides its reference.
    """

    is_accelerator: bool
    data_settings: dict[str, str] = field(default_factory=dict)
    large_image_directory: Path = Path()
    batch_size: int | None = None
    image_size: int | None = None
    turn_count: int | None = None
    participants: Sequence[str] | None = None

    def list_jobs(self, part: str) -> list[Job]:
        """Return a part's jobs.

        Args:
            part: A key of `HEADERS`.
        """
        return {
            "steps": self._list_step_jobs,
            "inference": self._list_inference_jobs,
            "default-run": self._list_default_run_jobs,
            "passes": self._list_pass_jobs,
            "runs": self._list_run_jobs,
            "feeding": self._list_feeding_jobs,
            "commands": self._list_command_jobs,
        }[part]()

    @property
    def _scale(self) -> int:
        return _ACCELERATOR_SCALE if self.is_accelerator else 1

    def _create_workload(
        self, model: str, image_size: int, batch_size: int, turn_count: int, note: str = ""
    ) -> Workload:
        image_size, batch_size = self.image_size or image_size, self.batch_size or batch_size
        settings = {
            "model_name_or_path": _MODEL_IDS[model],
            "image_size": image_size,
            "per_device_train_batch_size": batch_size,
            "classes_per_task": 10,
            "max_train_samples_per_class": 50 * self._scale,
            "max_eval_samples_per_class": 1,
        }
        name = ", ".join(filter(None, [model, f"{image_size} px", f"batch {batch_size}", note]))
        return Workload(name, self.data_settings | settings, self.turn_count or turn_count)

    def _list_step_jobs(self) -> list[Job]:
        if self.is_accelerator:
            return self._list_accelerator_step_jobs()
        other_rules = [f"trainer:{rule}" for rule in RULES if rule not in ("none", "turbo")]
        other_participants = ["infty:plus", "infty:fp32", "loop:turbo", "learner:none", "trainer:none", *other_rules]
        return [
            self._create_step_job(self._create_workload("ViT-B/16", 224, 8, 16), "trainer:none", "infty:plus"),
            self._create_step_job(self._create_workload("ViT-Ti/16", 64, 32, 30), _DEFAULT_METHOD, *other_participants),
            self._create_step_job(self._create_workload("ResNet-32", 32, 128, 10), "trainer:none"),
            # Nothing was tuned on these shapes.
            self._create_step_job(self._create_workload("DINOv2-S", 112, 12, 12), _DEFAULT_METHOD),
            self._create_step_job(self._create_workload("ResNet-50", 96, 20, 12)),
            self._create_step_job(self._create_workload("ViT-S/16", 48, 100, 10)),
        ]

    def _list_accelerator_step_jobs(self) -> list[Job]:
        def create_job(model: str, batch_size: int, *participants: str, note: str = "", **settings: object) -> Job:
            workload = self._create_workload(model, 224, batch_size, 5, note).replace_settings(**settings)
            workload = replace(workload, steps_per_turn=max(640 // batch_size, 10))
            return self._create_step_job(workload, *participants)

        return [
            create_job("ViT-B/16", 32, "upstream:compiled", "learner:compiled", "learner:eager"),
            # Each participant holds 12 GiB. With more of them, too little would be free for CUDA graphs.
            create_job("ViT-B/16", 128),
            *(create_job(model, 32) for model in ("ViT-Ti/16", "DINOv2-S", "ResNet-50")),
            create_job("ViT-B/16", 32, note="LoRA", lora_rank=8),
            create_job("ViT-B/16", 32, note="EASE", method="ease"),
        ]

    def _create_step_job(self, workload: Workload, *other_participants: str) -> Job:
        # The learner decodes an image once. On a CPU the steps are one epoch, so that all participants decode equally.
        step_count = steps.WARMUP_STEP_COUNT + workload.turn_count * workload.steps_per_turn
        draw_count = step_count * workload.settings["per_device_train_batch_size"]
        images_per_class = math.ceil(draw_count / CLASS_COUNT / (DEFAULT_EPOCH_COUNT if self.is_accelerator else 1))
        return Job(
            workload.replace_settings(classes_per_task=CLASS_COUNT, max_train_samples_per_class=images_per_class),
            partial(steps.measure_steps, names=self.participants or [*_MAIN_PARTICIPANTS, *other_participants]),
        )

    def _list_inference_jobs(self) -> list[Job]:
        workload = self._create_workload(*(("ViT-B/16", 224) if self.is_accelerator else ("ViT-Ti/16", 64)), 64, 2)
        sizes = {"max_train_samples_per_class": 5, "max_eval_samples_per_class": _TEST_IMAGES_PER_CLASS}
        class_count = CLASS_COUNT if self.is_accelerator else 4
        return [Job(workload.replace_settings(classes_per_task=class_count, **sizes), inference.measure_inference)]

    def _list_default_run_jobs(self) -> list[Job]:
        def create_job(task_count: int, images_per_class: int, note: str = "", **settings: object) -> Job:
            model, image_size = ("ViT-B/16", 224) if self.is_accelerator else ("ViT-Ti/16", 64)
            sizes = f"{task_count * 4 * images_per_class:,} images in {task_count} tasks"
            workload = self._create_workload(model, image_size, 32, 1, f"{sizes}{note}").replace_settings(
                num_tasks=task_count,
                classes_per_task=4,
                max_train_samples_per_class=images_per_class,
                max_eval_samples_per_class=min(images_per_class // 5, _TEST_IMAGES_PER_CLASS),
                **settings,
            )
            return Job(workload, default_run.measure_default_run)

        if not self.is_accelerator:
            return [create_job(10, 50)]
        return [create_job(10, 250), create_job(1, 50), create_job(1, 50, ", no CUDA graphs", cuda_graphs=False)]

    def _list_pass_jobs(self) -> list[Job]:
        vit = self._create_workload("ViT-B/16", 224, 256 if self.is_accelerator else 32, 3)
        resnet = self._create_workload("ResNet-32", 32, 128 * self._scale, 10)
        return [Job(workload, passes.measure_passes) for workload in (vit.replace_settings(torch_compile=True), resnet)]

    def _list_run_jobs(self) -> list[Job]:
        def create_job(task_count: int, note: str = "", **settings: object) -> Job:
            workload = self._create_workload("ViT-Ti/16", 64, 32 * self._scale, task_count, note)
            # Five training images for each test image, and a memory of 40% of a task, as in published CIFAR-100 runs.
            workload = workload.replace_settings(
                classes_per_task=4,
                max_train_samples_per_class=25 * self._scale,
                max_eval_samples_per_class=5 * self._scale,
                memory_size=40 * self._scale,
                **settings,
            )
            return Job(replace(workload, name=f"{workload.name}, {workload.turn_count} tasks"), runs.measure_runs)

        options = {"ranpac": {"projection_width": 1000 * min(self._scale, 10)}}
        other_methods = [method for method in METHODS if method not in (*_TEN_TASK_METHODS, "simplecil")]
        return [
            *(create_job(10, method=method, method_options=options.get(method)) for method in _TEN_TASK_METHODS),
            *(create_job(2, method=method) for method in other_methods),
            create_job(2, "LoRA", method="icarl", lora_rank=8),
        ]

    def _list_feeding_jobs(self) -> list[Job]:
        resnet = self._create_workload("ResNet-32", 32, 128 * self._scale, 5)
        workloads = [
            self._create_workload("ViT-Ti/16", 64, 32 * self._scale, 5),
            resnet.replace_settings(augmentation="padded_crop"),
        ]
        for model, batch_size in (("ViT-B/16", 8), ("ViT-Ti/16", 16)):
            workload = self._create_workload(model, 224, batch_size * self._scale, 5, "12 MP JPEGs")
            workloads.append(
                workload.replace_settings(
                    dataset_name=str(self.large_image_directory),
                    label_column_name=None,
                    classes_per_task=None,
                    max_train_samples_per_class=workload.settings["per_device_train_batch_size"],
                )
            )
        return [Job(workload, feeding.measure_feeding) for workload in workloads]

    def _list_command_jobs(self) -> list[Job]:
        workload = self._create_workload("ViT-Ti/16", 112, 32 * self._scale, 3)
        measure = partial(commands.measure_commands, image_directory=self.large_image_directory)
        return [Job(workload.replace_settings(num_tasks=1, max_train_samples_per_class=20), measure)]
