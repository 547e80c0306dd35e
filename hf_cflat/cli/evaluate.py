"""`hf-cflat evaluate`."""

import json
from collections.abc import Sequence

from hf_cflat.cli.launch import manage_rank
from hf_cflat.cli.settings import load_learner, parse_saved_task_settings


def run_command(argv: Sequence[str]) -> None:
    """Print a saved task's metrics on a dataset as JSON.

    Args:
        argv: The arguments after `evaluate`.
    """
    settings = parse_saved_task_settings("evaluate", argv)
    with manage_rank():
        learner = load_learner(settings)
        metrics = learner.evaluate(max_samples_per_class=settings.get("max_eval_samples_per_class"))
        if learner.args.process_index == 0:
            print(json.dumps(metrics, indent=2))
