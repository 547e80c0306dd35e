"""`hf-cflat study`."""

import logging
import shlex
from collections.abc import Sequence
from pathlib import Path

from hf_cflat.cli.help import build_help_layout
from hf_cflat.cli.parser import COMMAND_DESCRIPTIONS, add_method_file_argument, run_method_file
from hf_cflat.continual import ContinualConfig
from hf_cflat.errors import InputError
from hf_cflat.settings.reader import SettingsReader
from hf_cflat.study.config import read_study_config
from hf_cflat.study.plan import plan_study
from hf_cflat.study.report import print_tables
from hf_cflat.study.results import StudyRecord
from hf_cflat.study.runner import StudyRunner

_USAGE = "FILE.yaml --output_dir OUTPUT_DIR [...]"

logger = logging.getLogger("hf_cflat")


def run_command(argv: Sequence[str]) -> None:
    """Train the runs of a study that have no record yet.

    Args:
        argv: The arguments after `study`.
    """
    description = f"{COMMAND_DESCRIPTIONS['study']} The flags are those of train, and override the file's settings."
    reader = SettingsReader([ContinualConfig], "hf-cflat study", _USAGE, description)
    reader.parser.help_layout = build_help_layout("study", ["output_dir"])
    add_method_file_argument(reader.parser)
    flags, path = reader.parse_flags(argv, takes_file=True)
    if not path or not flags.get("output_dir"):
        raise InputError(f"Missing the study's file or --output_dir. Write `hf-cflat study {_USAGE}`.")
    output_directory = Path(flags.pop("output_dir")).expanduser()
    config = read_study_config(path, reader.names)
    run_method_file(flags.get("method_file"))
    pending_count = StudyRunner(plan_study(config, reader, flags), output_directory).train_pending_runs()
    if config.published:
        print_tables([StudyRecord.load(output_directory)])
    if pending_count:
        logger.info(f"Runs left to other processes: {pending_count}. If one of those stops, run this command again.")
    else:
        logger.info(f"All runs are done. For the tables, run `hf-cflat report {shlex.quote(str(output_directory))}`.")
