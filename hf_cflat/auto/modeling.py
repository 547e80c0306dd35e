"""The model class that `AutoModelForImageClassification` returns for a saved task with method-specific parts."""

import os
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy
from transformers import AutoModelForImageClassification, PreTrainedModel
from transformers.modeling_outputs import ImageClassifierOutput
from transformers.utils import SAFE_WEIGHTS_NAME

from hf_cflat.atomic import apply_umask
from hf_cflat.auto.configuration import SavedTaskConfig
from hf_cflat.continual.saved_task import MODEL_FILES, SavedTask, serialize_learner
from hf_cflat.errors import InputError
from hf_cflat.formats.results import LEARNER_NAME

_HUB_OPTIONS = ("token", "cache_dir", "force_download", "local_files_only")


class SavedTaskForImageClassification(PreTrainedModel):
    """A saved task's classifier, for prediction. Use `ContinualLearner` to train it further.

    Args:
        config: The class names.
        task: The task to load the model from.
    """

    config_class = SavedTaskConfig
    main_input_name = "pixel_values"

    def __init__(self, config: SavedTaskConfig, task: SavedTask) -> None:
        super().__init__(config)
        self.task = task
        self.classifier = task.load_model()

    def forward(self, pixel_values: Tensor, labels: Tensor | None = None, **_: Any) -> ImageClassifierOutput:
        """Return the logits, and their cross-entropy if `labels` is given.

        Args:
            pixel_values: The output of the task's image processor.
            labels: One class index for each image.
        """
        logits = self.classifier(pixel_values).logits
        loss: Any = None if labels is None else cross_entropy(logits, labels)
        return ImageClassifierOutput(loss=loss, logits=logits)

    @classmethod
    def from_pretrained(cls, source: str | os.PathLike[str], *_: Any, **options: Any) -> Self:  # type: ignore[override]
        """Load a saved task. Its method builds the model task by task, which transformers' loader cannot do.

        Args:
            source: A task directory or a Hub id.
            **options: `revision`, `subfolder`, `device_map` (one device or "auto"), `token`, `cache_dir`,
                `force_download` and `local_files_only`, as in transformers.

        Raises:
            InputError: If the task cannot be read, or `dtype` is not fp32.
        """
        dtype = options.get("dtype") or options.get("torch_dtype")
        if dtype not in (None, "auto", "float32", torch.float32):
            raise InputError(
                f"dtype={dtype} is unsupported: this model's weights stay in fp32. "
                "Leave dtype out, and use torch.autocast for speed."
            )
        hub_options = {name: options[name] for name in _HUB_OPTIONS if name in options}
        if Path(source).is_dir():
            task = SavedTask.read(Path(source, options.get("subfolder") or ""))
        else:
            task = SavedTask.open(source, MODEL_FILES, revision=options.get("revision"), **hub_options)
        config = SavedTaskConfig(id2label=dict(enumerate(task.class_names)))
        config.label2id = {name: label for label, name in enumerate(task.class_names)}
        config.name_or_path = str(source)
        model = cls(config, task)
        device = options.get("device_map")
        if device == "auto":
            device = torch.accelerator.current_accelerator(check_available=True)
        return (model.to(device) if device is not None else model).eval()

    def save_pretrained(self, save_directory: str | os.PathLike[str], **_: Any) -> None:  # type: ignore[override]
        """Write the files that prediction needs.

        Args:
            save_directory: The directory, which is created if necessary.
        """
        directory = Path(save_directory)
        directory.mkdir(parents=True, exist_ok=True)
        self.classifier.save(directory)
        apply_umask(directory / SAFE_WEIGHTS_NAME)
        (directory / LEARNER_NAME).write_bytes(serialize_learner(self.task.settings, self.task.history))


AutoModelForImageClassification.register(SavedTaskConfig, SavedTaskForImageClassification)
