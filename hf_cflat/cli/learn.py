"""`hf-cflat learn`."""

from collections.abc import Sequence

from hf_cflat.cli.launch import manage_rank
from hf_cflat.cli.settings import load_learner, parse_saved_task_settings


def run_command(argv: Sequence[str]) -> None:
    """Train a saved task on new data.

    Args:
        argv: The arguments after `learn`.
    """
    settings = parse_saved_task_settings("learn", argv, required=["output_dir"])
    with manage_rank():
        load_learner(settings).learn()
