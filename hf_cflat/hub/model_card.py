"""The generated model card of a task."""

import html
import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from huggingface_hub import EvalResult, ModelCard, ModelCardData

from hf_cflat.formats.results import Results
from hf_cflat.formats.tables import format_result_rows, format_summary_lines
from hf_cflat.hub.task_upload import TaskUpload

CARD_NAME = "README.md"
PLOT_NAME = "accuracy.png"
METRIC_NAMES = {
    "accuracy": "Accuracy on all tasks after the last (%)",
    "balanced_accuracy": "Balanced accuracy on all tasks after the last (%)",
    "top5_accuracy": "Top-5 accuracy on all tasks after the last (%)",
    "average_accuracy": "Mean of that accuracy over the tasks (%)",
    "average_balanced_accuracy": "Mean of that balanced accuracy over the tasks (%)",
    "forgetting": "Forgetting (points)",
    "new_task_accuracy": "Accuracy on the newest task (%)",
}
"""The names of the card's evaluation results, by type. A later push replaces the results with these names."""


def build_card(
    upload: TaskUpload, repo_id: str, include_exemplars: bool, license_metadata: Mapping[str, Any]
) -> ModelCard:
    """Return the card of a task, without any edits by the user.

    Args:
        upload: The task.
        repo_id: The repository's full id.
        include_exemplars: Whether the commit holds the method's training images.
        license_metadata: The result of `read_base_license`.
    """
    card_data = ModelCardData(
        library_name="transformers",
        pipeline_tag="image-classification",
        tags=["hf_cflat", "continual-learning"],
        base_model=upload.base_model_id,
        datasets=list(dict.fromkeys(record.dataset for record in upload.history if record.dataset)) or None,
        model_name=repo_id.rpartition("/")[2],
        eval_results=_build_eval_results(upload) or None,
        **license_metadata,
    )
    settings = {name: json.dumps(value) for name, value in sorted(upload.settings.items()) if value not in (None, {})}
    return ModelCard.from_template(
        card_data,
        template_str=Path(__file__).with_name("card.md.jinja").read_text(encoding="utf-8"),
        upload=upload,
        repo_id=repo_id,
        include_exemplars=include_exemplars,
        rows=[[escape_markdown(cell) for cell in row] for row in format_result_rows(upload.results)],
        summary_lines=format_summary_lines(upload.results),
        settings=settings,
        plot_name=PLOT_NAME,
        escape=escape_markdown,
    )


def render_plot(results: Results) -> bytes:
    """Return the card's plot of the accuracy over tasks, as a PNG file.

    Args:
        results: The results up to the pushed task.
    """
    from hf_cflat.analysis import Run, accuracy_plot, png  # Imports matplotlib, which only the upload process needs.

    return png(accuracy_plot([Run("card", results)]))


def escape_markdown(value: object) -> str:
    """Return Markdown that renders as the literal text of `value`, in a paragraph or a table cell.

    Args:
        value: A name or a setting's value. Runs of whitespace become one space.
    """
    text = " ".join(str(value).split())
    return html.escape(re.sub(r"([\\`*_{}\[\]()#+!|~$:@=-]|\.(?=\D))", r"\\\1", text), quote=False)


def _build_eval_results(upload: TaskUpload) -> list[EvalResult]:
    results = upload.results
    datasets = {record.dataset for record in upload.history}
    dataset = datasets.pop() if len(datasets) == 1 else None
    metrics = {
        "accuracy": results.last_accuracy,
        "balanced_accuracy": results.last_balanced_accuracy,
        "top5_accuracy": results.last_top5_accuracy if results.has_top5_accuracy else None,
        "average_accuracy": results.average_accuracy,
        "average_balanced_accuracy": results.average_balanced_accuracy,
        "forgetting": results.forgetting,
        "new_task_accuracy": results.accuracy_matrix[-1][-1],
    }
    return [
        EvalResult(
            task_type="image-classification",
            dataset_type=dataset or "imagefolder",
            dataset_name=dataset or "own images",
            metric_type=metric_type,
            metric_value=round(value, 2),
            metric_name=METRIC_NAMES[metric_type],
        )
        for metric_type, value in metrics.items()
        if value is not None
    ]
