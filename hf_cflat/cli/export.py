"""`hf-cflat export`."""

import logging
from collections.abc import Sequence
from pathlib import Path

from hf_cflat.cli.parser import add_saved_task_arguments, create_parser, run_method_file
from hf_cflat.continual import ContinualLearner
from hf_cflat.errors import InputError
from hf_cflat.settings.reader import BOOLEAN_FLAG

logger = logging.getLogger("hf_cflat")


def run_command(argv: Sequence[str]) -> None:
    """Write a saved task to a new directory.

    Args:
        argv: The arguments after `export`.
    """
    parser = create_parser("export")
    add_saved_task_arguments(parser)
    parser.add_argument("--output_dir", required=True, type=Path, help="A new or empty directory.")
    parser.add_argument(
        "--include_exemplars",
        default=False,
        help="Also write the exemplars, which are training images.",
        **BOOLEAN_FLAG,
    )
    args = parser.parse_args(argv)
    run_method_file(args.method_file)
    learner = ContinualLearner.from_pretrained(args.model_name_or_path, revision=args.revision)
    exemplars = learner.method.get_exemplars()
    if args.include_exemplars and exemplars is not None and not len(exemplars):
        raise InputError(
            f"{args.model_name_or_path} has no exemplars. Export the task from inside its run's output_dir, "
            "or omit --include_exemplars."
        )
    learner.save_pretrained(args.output_dir, include_exemplars=args.include_exemplars)
    logger.info(f"Saved {args.output_dir}.")
