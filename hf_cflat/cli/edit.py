"""`hf-cflat edit`."""

import csv
from collections.abc import Sequence

from hf_cflat.cli.parser import add_saved_task_arguments, create_parser, run_method_file
from hf_cflat.continual import ContinualLearner
from hf_cflat.errors import InputError


def run_command(argv: Sequence[str]) -> None:
    """Remove, rename or merge classes of a saved task, and save the result as the next task.

    Args:
        argv: The arguments after `edit`.
    """
    parser = create_parser("edit")
    add_saved_task_arguments(parser)
    parser.add_argument("--output_dir", required=True, help="A new directory, or the run that ends with the task.")
    for flag, metavar, help_text in (
        ("--remove", "NAME", "Remove a class."),
        ("--rename", "OLD=NEW", "Rename a class."),
        ("--merge", "A,B=NAME", "Merge classes. Put a name that has a comma in double quotes, as in CSV."),
    ):
        parser.add_argument(flag, action="append", default=[], metavar=metavar, help=f"{help_text} Repeatable.")
    args = parser.parse_args(argv)
    renames = [_split_assignment(value, "--rename OLD=NEW") for value in args.rename]
    if len(dict(renames)) < len(renames):
        raise InputError("--rename names a class twice. Name each class once.")
    merge: dict[str, list[str]] = {}
    for value in args.merge:
        members, name = _split_assignment(value, "--merge A,B=NAME")
        merge.setdefault(name, []).extend(*csv.reader([" ".join(members.splitlines())], skipinitialspace=True))
    run_method_file(args.method_file)
    learner = ContinualLearner.from_pretrained(args.model_name_or_path, revision=args.revision, use_cpu=True)
    learner.edit(args.output_dir, remove=args.remove, rename=dict(renames), merge=merge)


def _split_assignment(value: str, usage: str) -> tuple[str, str]:
    left, _, right = value.rpartition("=")
    if not left:
        raise InputError(f"Cannot parse {value!r}. Write it as {usage}.")
    return left, right
