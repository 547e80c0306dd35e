"""`hf-cflat report`."""

from collections.abc import Sequence
from pathlib import Path

from hf_cflat.analysis import Run, write_report
from hf_cflat.analysis.run import get_results_path
from hf_cflat.cli.parser import create_parser
from hf_cflat.errors import InputError, add_error_context
from hf_cflat.study.report import print_tables, write_study_report
from hf_cflat.study.results import Labels, StudyRecord, get_study_path, is_study


def run_command(argv: Sequence[str]) -> None:
    """Write the report of runs or of studies, and print its path.

    Args:
        argv: The arguments after `report`.
    """
    parser = create_parser("report")
    parser.add_argument("runs", nargs="+", metavar="RUN", help="A run or study directory, or the JSON file of one.")
    parser.add_argument(
        "--output_dir",
        "--output-dir",
        type=lambda text: Path(text).expanduser(),
        metavar="DIR",
        help="The directory of the page and the PNGs. Default: RUN/report for one run, and ./report for several.",
    )
    parser.add_argument(
        "--baseline",
        action="append",
        metavar="AXIS=LABEL",
        help="Pair a study's cells with this one, in place of its own baseline. Repeat it for several axes.",
    )
    args = parser.parse_intermixed_args(argv)
    if any(map(is_study, args.runs)):
        _report_studies(args.runs, args.baseline, args.output_dir)
        return
    runs = [Run.load(path) for path in args.runs]
    if args.baseline:
        raise InputError("--baseline applies to a study, and these are single runs. Leave it out.")
    print(write_report(runs, args.output_dir or _get_default_directory([get_results_path(path) for path in args.runs])))


def _report_studies(paths: list[str], baseline_flags: list[str] | None, output_dir: Path | None) -> None:
    studies = []
    for path in paths:
        if not is_study(path):
            raise InputError(f"{path} is not a study. Give only studies, or only runs.")
        study = StudyRecord.load(path)
        with add_error_context(f"--baseline, for {path}"):
            studies.append(study.replace_baseline(_parse_labels(baseline_flags)) if baseline_flags else study)
    page = write_study_report(studies, output_dir or _get_default_directory([get_study_path(path) for path in paths]))
    print_tables(studies)
    print(page)


def _parse_labels(flags: list[str]) -> Labels:
    labels = {axis: label for axis, _, label in (flag.partition("=") for flag in flags)}
    if len(labels) < len(flags) or not all(labels.values()):
        raise InputError("Write AXIS=LABEL, such as rule=cflat, once for each axis.")
    return labels


def _get_default_directory(files: list[Path]) -> Path:
    return (files[0].parent if len(files) == 1 else Path()) / "report"
