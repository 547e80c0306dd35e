"""The report: one HTML page with embedded plots, and the same plots as PNG files."""

from base64 import b64encode
from collections.abc import Mapping, Sequence
from pathlib import Path, PureWindowsPath

from jinja2 import Environment, PackageLoader, StrictUndefined

from hf_cflat.analysis.diagnostic_plots import (
    MAX_SLICES,
    plot_flatness,
    plot_gradient_drift,
    plot_loss_landscape,
    plot_norm_quantiles,
)
from hf_cflat.analysis.drawing import get_color, png
from hf_cflat.analysis.forgetting import compare_class_accuracies, compute_class_drops
from hf_cflat.analysis.plots import (
    accuracy_plot,
    plot_accuracy_matrix,
    plot_balanced_accuracy,
    plot_passes_per_step,
    plot_step_types,
)
from hf_cflat.analysis.report_directory import replace_files
from hf_cflat.analysis.run import Run
from hf_cflat.formats.checks import compute_calibration_error

_PAGE_NAME = "report.html"


def write_report(runs: Sequence[Run], output_dir: str | Path) -> Path:
    """Write the page and its PNG files, replacing any earlier report in the directory.

    Args:
        runs: The runs to show, which are numbered from 1.
        output_dir: The report's directory. It is created if necessary.

    Returns:
        The path of the page.

    Raises:
        InputError: If the directory is not writable, or the report would overwrite a file that no report wrote.
    """
    images = _render_images(runs)
    # A directory's name, and so a run's, need not be valid Unicode.
    page = _render_page(runs, images).encode("utf-8", errors="replace")
    replace_files(Path(output_dir), {**images, _PAGE_NAME: page})
    return Path(output_dir, _PAGE_NAME)


def _render_page(runs: Sequence[Run], images: Mapping[str, bytes]) -> str:
    environment = Environment(
        loader=PackageLoader(__package__, "."),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    # The settings hold local paths. PureWindowsPath splits at both slashes and backslashes.
    environment.filters["basename"] = lambda path: PureWindowsPath(path or "").name
    task_splits = [[(task.domain, task.class_names) for task in run.tasks] for run in runs]
    return environment.get_template("report.html.jinja").render(
        runs=runs,
        have_same_tasks=all(split == task_splits[0] for split in task_splits),
        images={name: b64encode(image).decode() for name, image in images.items()},
        compute_class_drops=compute_class_drops,
        compare_class_accuracies=compare_class_accuracies,
        compute_calibration_error=compute_calibration_error,
        get_color=get_color,
        max_slices=MAX_SLICES,
    )


def _render_images(runs: Sequence[Run]) -> dict[str, bytes]:
    images = {"accuracy.png": png(accuracy_plot(runs))}
    if len(runs) > 1 and any(run.results.has_distinct_balanced_accuracy for run in runs):
        images["balanced-accuracy.png"] = png(plot_balanced_accuracy(runs))
    if len(runs) > 1 and any(run.has_training_steps for run in runs):
        images["passes.png"] = png(plot_passes_per_step(runs))
    for number, run in enumerate(runs, 1):
        images[f"matrix-{number}.png"] = png(plot_accuracy_matrix(run))
        if run.has_training_steps:
            images[f"passes-{number}.png"] = png(plot_step_types(run))
        if run.gradients:
            images[f"drift-{number}.png"] = png(plot_gradient_drift(run.gradients))
            images[f"qq-{number}.png"] = png(plot_norm_quantiles(run.gradients))
        if len(run.flatness) > 1:
            images[f"flatness-{number}.png"] = png(plot_flatness(run.flatness))
        if run.flatness:
            images[f"landscape-{number}.png"] = png(plot_loss_landscape(run.flatness))
    return images
