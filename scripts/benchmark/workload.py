"""The model, the data and the settings of one measurement."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any, Self

import torch

from hf_cflat import ContinualConfig
from hf_cflat.continual.resolve import resolve_config
from hf_cflat.data import Task, read_train_and_test, split_into_tasks
from hf_cflat.models import Classifier, load_classifier

Row = list[str]
"""One row of a Markdown table."""
FAILURE_PREFIX = "failed: "


@dataclass(frozen=True)
class Workload:
    """One measurement.

    Args:
        name: The first column of its rows.
        settings: The settings of `hf-cflat train`.
        turn_count: The number of timed turns of each participant.
        steps_per_turn: The training steps in a turn, in the `steps` part.
        timeout: The longest that a participant's start-up or turn may take, in seconds.
    """

    name: str
    settings: dict[str, Any]
    turn_count: int
    steps_per_turn: int = 4
    timeout: float = 1800

    def replace_settings(self, **settings: object) -> Self:
        """Return a copy with other settings.

        Args:
            **settings: The settings to add or replace.
        """
        return replace(self, settings=self.settings | settings)

    @contextmanager
    def create_config(self, **overrides: Any) -> Iterator[ContinualConfig]:
        """Yield the resolved config, with a temporary output directory.

        Args:
            **overrides: Settings that replace the workload's.
        """
        with tempfile.TemporaryDirectory() as directory:
            config = ContinualConfig(directory, disable_tqdm=True, save_strategy="no", **self.settings | overrides)
            yield resolve_config(config)


def load_first_task(args: ContinualConfig) -> tuple[Task, Classifier]:
    """Return the first task, and the unmodified checkpoint with a random head for its classes.

    Args:
        args: The source of the model, the data and the device.
    """
    task = split_into_tasks(*read_train_and_test(None, args, seed=0), args)[0]
    classifier = load_classifier(args.model_name_or_path, args)
    classifier.add_classes(task.class_names, torch.Generator().manual_seed(0), random_head=True)
    return task, classifier.to(args.device)
