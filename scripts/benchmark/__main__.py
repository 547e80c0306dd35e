"""Measure hf_cflat's speed through each interface, and print a Markdown table for each part, row by row."""

import argparse
import sys
import tempfile
import traceback
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import torch
import transformers

from hf_cflat.cli.process import disable_heap_trimming
from hf_cflat.continual import hardware
from scripts.benchmark import feeding, offline
from scripts.benchmark.suite import CLASS_COUNT, HEADERS, Job, Suite
from scripts.benchmark.timing import format_error, start_fork_server
from scripts.benchmark.workload import FAILURE_PREFIX, Row, Workload

_LARGE_IMAGE_SIZE = (4000, 3000)
_LARGE_IMAGE_COUNTS = {"cpu": 40, "accelerator": 640}


def main(argv: Sequence[str] | None = None) -> int:
    """Run the benchmark, and return the exit status: 1 if a row has failed, else 0.

    Args:
        argv: The command-line arguments. Default: those of the process.
    """
    options = _parse_arguments(argv)
    disable_heap_trimming()
    start_fork_server()
    with tempfile.TemporaryDirectory() as directory:
        jobs_by_part = _prepare_jobs(options, Path(directory))
        has_failed = False
        for part, jobs in jobs_by_part.items():
            header = HEADERS[part]
            print(f"\n## {part}\n\n{_format_row(header, header)}\n{_format_row(['---'] * len(header), header)}")
            for job in jobs:
                for row in _run_job(job, options, Path(directory, "checkpoints")):
                    has_failed |= row[-1].startswith(FAILURE_PREFIX)
                    print(_format_row(row, header), flush=True)
    return int(has_failed)


def _parse_arguments(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m scripts.benchmark", description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=list(HEADERS), default=list(HEADERS), help="Default: all.")
    parser.add_argument(
        "--only", nargs="+", default=[""], metavar="TEXT", help="Only workloads with one in their name."
    )
    source = parser.add_mutually_exclusive_group()
    source.add_argument("--dataset_name", default="uoft-cs/cifar100", help="CIFAR-100, or a directory of its files.")
    source.add_argument("--offline", action="store_true", help="Use random weights and generated JPEG files.")
    parser.add_argument(
        "--sizes",
        choices=list(_LARGE_IMAGE_COUNTS),
        default="accelerator" if torch.accelerator.is_available() else "cpu",
        help="The device for which the workloads are sized. Default: this machine's.",
    )
    parser.add_argument("--batch_size", type=int, help="Replaces every workload's batch size.")
    parser.add_argument("--image_size", type=int, help="Replaces every workload's image size.")
    parser.add_argument("--turns", type=int, help="Replaces every workload's number of timed turns.")
    parser.add_argument("--participants", nargs="+", help="Those of the steps part, such as upstream or trainer:sam.")
    parser.add_argument("--timeout", type=float, default=Workload.timeout, help="Seconds for a start-up or a turn.")
    options = parser.parse_args(argv)
    if options.turns is not None and options.turns < 2:
        parser.error("--turns must be 2 or more, for the quartiles")
    return options


def _prepare_jobs(options: argparse.Namespace, directory: Path) -> dict[str, list[Job]]:
    """Select the jobs, write the images that they need, and print the environment."""
    data_settings = {"dataset_name": options.dataset_name, "label_column_name": "fine_label"}
    if options.offline:
        data_settings = {"dataset_name": str(directory / "dataset")}
    suite = Suite(
        is_accelerator=options.sizes == "accelerator",
        data_settings=data_settings,
        large_image_directory=directory / "large-images",
        batch_size=options.batch_size,
        image_size=options.image_size,
        turn_count=options.turns,
        participants=options.participants,
    )
    jobs_by_part = {}
    for part in options.parts:
        jobs = [job for job in suite.list_jobs(part) if any(text in job.workload.name for text in options.only)]
        if jobs:
            jobs_by_part[part] = jobs
    if not jobs_by_part:
        sys.exit(f"No workload's name contains {' or '.join(options.only)}. Give --only a model, such as ViT-Ti.")

    if options.offline:
        settings = [job.workload.settings for jobs in jobs_by_part.values() for job in jobs]
        train_count = max(job_settings["max_train_samples_per_class"] for job_settings in settings)
        test_count = max(job_settings["max_eval_samples_per_class"] for job_settings in settings)
        offline.write_random_dataset(directory / "dataset", CLASS_COUNT, train_count, test_count)
    source = Workload("", data_settings | {"model_name_or_path": "scratch:resnet32"}, turn_count=0)
    if jobs_by_part.keys() & {"feeding", "commands"}:
        image_count = _LARGE_IMAGE_COUNTS[options.sizes]
        feeding.write_large_images(source, suite.large_image_directory, image_count, _LARGE_IMAGE_SIZE)
    with source.create_config() as args:
        print(
            f"{hardware.describe_hardware(args)}, {'bf16' if args.bf16 else 'fp32'}, "
            f"{args.dataloader_num_workers} loader workers, "
            f"torch {torch.__version__}, transformers {transformers.__version__}, "
            f"{'random weights and generated JPEG files' if options.offline else 'pretrained weights and CIFAR-100'}",
            flush=True,
        )
    return jobs_by_part


def _run_job(job: Job, options: argparse.Namespace, checkpoint_root: Path) -> Iterator[Row]:
    """Yield a job's rows. An exception becomes a row, so that the other jobs still run."""
    workload = replace(job.workload, timeout=options.timeout)
    try:
        if options.offline:
            checkpoint = offline.save_random_checkpoint(workload.settings["model_name_or_path"], checkpoint_root)
            workload = workload.replace_settings(model_name_or_path=checkpoint)
        yield from job.measure(workload)
    except Exception as error:
        traceback.print_exc()
        yield [workload.name, FAILURE_PREFIX + format_error(error)]


def _format_row(row: Row, header: Row) -> str:
    cells = [cell.replace("|", "\\|") for cell in row] + [""] * (len(header) - len(row))
    return f"| {' | '.join(cells)} |"


if __name__ == "__main__":
    sys.exit(main())
