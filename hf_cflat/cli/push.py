"""`hf-cflat push`."""

from collections.abc import Sequence
from pathlib import Path

from hf_cflat.cli.parser import add_method_file_argument, create_parser, run_method_file
from hf_cflat.continual.run_directory import RunDirectory
from hf_cflat.continual.uploads import push_tasks
from hf_cflat.errors import InputError
from hf_cflat.formats.results import RESULTS_NAME
from hf_cflat.hub import HubRepo
from hf_cflat.serialization import read_json
from hf_cflat.settings.reader import BOOLEAN_FLAG


def run_command(argv: Sequence[str]) -> None:
    """Upload the tasks of a run, or one task, to the Hub.

    Args:
        argv: The arguments after `push`.
    """
    parser = create_parser("push")
    source = parser.add_mutually_exclusive_group(required=True)
    source.add_argument("run", nargs="?", type=Path, metavar="RUN", help="A run directory, or one task directory.")
    source.add_argument("--output_dir", type=Path, metavar="RUN", help="The same, as train names it.")
    parser.add_argument("--hub_model_id", help="The repo. Default: the run's hub_model_id.")
    parser.add_argument("--hub_private_repo", default=True, help="Give false for a public repo.", **BOOLEAN_FLAG)
    parser.add_argument(
        "--hub_include_exemplars",
        help="Upload the exemplars, which are training images. Default: only if the repo has some.",
        **BOOLEAN_FLAG,
    )
    add_method_file_argument(parser)
    args = parser.parse_args(argv)
    run_method_file(args.method_file)

    directory = args.run or args.output_dir
    results_path = directory / RESULTS_NAME
    run_settings = read_json(results_path)["config"] if results_path.is_file() else {}
    repo_id = args.hub_model_id or run_settings.get("hub_model_id")
    if not repo_id:
        raise InputError("Missing --hub_model_id. Give a repo, such as me/birds.")
    push_tasks(
        HubRepo(repo_id, args.hub_private_repo, args.hub_include_exemplars),
        RunDirectory(directory).list_task_directories() or [directory],
        base_model=run_settings.get("model_name_or_path"),
    )
