"""The list of subcommands, and the flags that several of them share."""

import argparse
import runpy
from pathlib import Path

from hf_cflat.errors import InputError
from hf_cflat.settings.parser import ArgumentParser

COMMAND_DESCRIPTIONS = {
    "train": "Split a dataset into tasks and train on them in order. Run it again to resume.",
    "learn": "Continue a saved task, or any image classifier, with one more task from new data alone.",
    "edit": "Remove, rename or merge classes of a saved task, without training.",
    "evaluate": "Evaluate a saved task on a dataset.",
    "predict": "Print one JSON line for each image, with its path, label, score and whether it is unknown.",
    "flatness": "Measure a saved task's sharpness, curvature and loss landscape, for the report.",
    "export": "Copy a saved task to a new directory, with or without its exemplars.",
    "push": "Upload a run's saved tasks to the Hub.",
    "study": "Train a grid of settings with several seeds. Run it again to resume.",
    "report": "Write tables and plots: an HTML page for runs, or paired differences for studies.",
}


def create_parser(command: str) -> ArgumentParser:
    """Return a parser without arguments.

    Args:
        command: The subcommand's name.
    """
    return ArgumentParser(prog=f"hf-cflat {command}", description=COMMAND_DESCRIPTIONS[command], allow_abbrev=False)


def add_saved_task_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the flags that select a saved task, and `--method_file`.

    Args:
        parser: A subcommand's parser.
    """
    parser.add_argument("--model_name_or_path", required=True, help="A task directory or a Hub repo.")
    parser.add_argument("--revision", "--model_revision", help="The task of a Hub repo, such as task-0.")
    add_method_file_argument(parser)


def add_method_file_argument(parser: argparse.ArgumentParser) -> None:
    """Add `--method_file`.

    Args:
        parser: A subcommand's parser.
    """
    parser.add_argument("--method_file", type=Path, help="A Python file to run first, which registers your own method.")


def run_method_file(path: Path | None) -> None:
    """Run the file that registers the user's own method.

    Args:
        path: The value of `--method_file`. None does nothing.
    """
    if path is None:
        return
    if not path.is_file():
        raise InputError(f"--method_file {path} does not exist. Give a Python file.")
    runpy.run_path(str(path))
