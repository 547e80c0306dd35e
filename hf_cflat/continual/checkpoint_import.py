"""Converting a classifier that was trained elsewhere into a first task, which `learn` and `edit` can continue."""

import hashlib
import logging
from pathlib import Path

from hf_cflat.continual.config import ContinualConfig
from hf_cflat.continual.evaluation import create_unmeasured_scores
from hf_cflat.continual.saved_task import SavedTask
from hf_cflat.continual.state import LearnerState, save_state
from hf_cflat.errors import InputError
from hf_cflat.formats.results import HEAD, TaskRecord
from hf_cflat.methods import METHODS
from hf_cflat.methods.damped_lda import DampedLDA
from hf_cflat.models import load_classifier
from hf_cflat.patching import patch_attributes

logger = logging.getLogger("hf_cflat")


def import_checkpoint(args: ContinualConfig, directory: Path) -> SavedTask:
    """Save the checkpoint `args.model_name_or_path`, with its head and its classes, as task 0.

    Args:
        args: The resolved settings.
        directory: The task directory to create. Each rank needs its own.

    Raises:
        InputError: The checkpoint has no trained single-label head, or `args.method` is not the default method.
    """
    if METHODS[args.method] is not DampedLDA:
        raise InputError(
            f"method={args.method!r} cannot keep the classes of {args.model_name_or_path}, which hf-cflat did not "
            "train. Omit method and the memory's size, or drop those classes with `hf-cflat train`."
        )
    model = load_classifier(args.model_name_or_path, args, args.build, keep_head=True)
    record = TaskRecord(
        class_names=model.class_names,
        scores={HEAD: create_unmeasured_scores(model.task_sizes)},
        checkpoint_digest=hashlib.sha256(model.head.weight.detach().numpy().tobytes()).hexdigest(),
    )
    # transformers writes only on the first rank, and the machines need not share a temporary directory.
    with patch_attributes(model.backbone.network, should_save_on_this_rank=lambda is_main_process: True):
        save_state(LearnerState(DampedLDA(model, args), [record]), args, directory)
    logger.info(f"Keeping the {len(model.class_names)} classes of {args.model_name_or_path}, as task 0.")
    return SavedTask.read(directory)
