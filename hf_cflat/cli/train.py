"""`hf-cflat train`."""

from collections.abc import Sequence

from hf_cflat.cli.launch import manage_rank
from hf_cflat.cli.parser import COMMAND_DESCRIPTIONS
from hf_cflat.cli.settings import parse_settings
from hf_cflat.continual import ContinualConfig, ContinualLearner

_REQUIRED_SETTINGS = ("model_name_or_path", "dataset_name", "output_dir")


def run_command(argv: Sequence[str]) -> None:
    """Train a base model on the tasks of a dataset.

    Args:
        argv: The arguments after `train`.
    """
    args = parse_settings(ContinualConfig, argv, "hf-cflat train", COMMAND_DESCRIPTIONS["train"], _REQUIRED_SETTINGS)
    with manage_rank():
        ContinualLearner(args).train()
