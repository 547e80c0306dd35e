"""`hf-cflat predict`."""

import json
import logging
from collections.abc import Sequence
from itertools import tee

import torch

from hf_cflat.cli.parser import add_saved_task_arguments, create_parser, run_method_file
from hf_cflat.continual.prediction import classify_images
from hf_cflat.continual.saved_task import MODEL_FILES, SavedTask
from hf_cflat.data import find_image_files
from hf_cflat.errors import InputError
from hf_cflat.methods.lda_state import STATISTICS_NAME, read_lda_state
from hf_cflat.validation import COUNT, check_ranges
from hf_cflat.vit import use_fast_linears

logger = logging.getLogger("hf_cflat")


def run_command(argv: Sequence[str]) -> None:
    """Print a saved task's prediction for each image as a JSON line.

    Args:
        argv: The arguments after `predict`.
    """
    parser = create_parser("predict")
    parser.add_argument("images", nargs="+", metavar="IMAGE_OR_DIRECTORY", help="Directories are searched recursively.")
    add_saved_task_arguments(parser)
    parser.add_argument("--per_device_eval_batch_size", type=int, default=32, metavar="N", help="Images in a batch.")
    parser.add_argument("--top_k", type=int, metavar="K", help="Also list the K most probable classes.")
    parser.add_argument("--use_cpu", action="store_true", help="Use the CPU even if there is a GPU.")
    args = parser.parse_intermixed_args(argv)
    check_ranges(args, per_device_eval_batch_size=COUNT, top_k=COUNT)
    for path in args.images:
        next(find_image_files(path))  # Rejects an invalid path before the first prediction.
    run_method_file(args.method_file)
    task = SavedTask.open(args.model_name_or_path, (*MODEL_FILES, STATISTICS_NAME), revision=args.revision)
    model = task.load_model()
    if not args.use_cpu:
        model.to(torch.accelerator.current_accelerator(check_available=True))
    use_fast_linears(model)
    detector = None
    if STATISTICS_NAME in task.method.files and (task.directory / STATISTICS_NAME).exists():
        task.verify([STATISTICS_NAME])
        statistics, head_fit = read_lda_state(task.directory)
        detector = head_fit.build_unknown_detector(statistics.to(model.head.weight.device))

    paths, images = tee(find_image_files(args.images))
    unreadable_count = 0
    predictions = classify_images(model, images, args.per_device_eval_batch_size, detector, args.top_k)
    for path, prediction in zip(paths, predictions, strict=True):
        if isinstance(prediction, InputError):
            logger.warning(prediction)
            unreadable_count += 1
        else:
            print(json.dumps({"path": str(path), **prediction}), flush=True)
    if unreadable_count:
        raise InputError(f"{unreadable_count} of the images could not be read. All others have a prediction.")
