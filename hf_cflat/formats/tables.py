"""The results of a run as rows of text, for the terminal and the model card."""

from hf_cflat.formats.results import Results, TaskSummary

_HEADER = ["Task", "Classes", "Accuracy", "Balanced", "On new", "On first", "Passes/step", "Images/s"]
MAX_LISTED_CLASSES = 5


def format_result_rows(results: Results) -> list[list[str]]:
    """Return a header row and one row per task. A dash stands for a metric that was not measured.

    Args:
        results: The run's results.
    """
    rows = [list(_HEADER)]
    for index, (task, class_count) in enumerate(zip(results.tasks, results.class_counts, strict=True)):
        metrics = (
            results.accuracies[index],
            results.get_balanced_accuracy(index),
            results.accuracy_matrix[index][-1],
            results.accuracy_matrix[index][0],
            task.passes_per_step,
            task.train_samples_per_second,
        )
        name = f"task-{index} {task.domain or ''}".strip()
        name += " (edit)" if task.edit else " (failed)" if task.regression and task.regression.failed else ""
        rows.append([name, str(class_count), *("-" if metric is None else f"{metric:.2f}" for metric in metrics)])
    return rows


def format_summary_lines(results: Results) -> list[str]:
    """Return the run's summary metrics, and the latest task's accuracy on the `regression_dataset`.

    Args:
        results: The run's results.
    """
    lines = [
        _join_metrics(
            {"Avg": results.average_accuracy, "Last": results.last_accuracy, "Forgetting": results.forgetting}
        ),
        _join_metrics(
            {"Balanced Avg": results.average_balanced_accuracy, "Balanced Last": results.last_balanced_accuracy}
        ),
    ]
    if results.has_top5_accuracy:
        lines.append(
            _join_metrics({"Top-5 Avg": results.average_top5_accuracy, "Top-5 Last": results.last_top5_accuracy})
        )
    check = results.tasks[-1].regression
    if check:
        lines.append(
            f"Old classes: {check.before:.2f} before, {check.after:.2f} after, "
            f"on {check.image_count} images of {len(check.classes)} classes."
        )
    elif results.last_accuracy is None:
        lines.append(
            "Some classes or domains had no test images here. To measure them, run `hf-cflat evaluate` on their data."
        )
    return [line for line in lines if line]


def format_check_lines(task: TaskSummary) -> list[str]:
    """Return the old classes that a task has harmed most, and its collisions. The lines hold unescaped class names.

    Args:
        task: The task.
    """
    classes = task.regression.classes[:MAX_LISTED_CLASSES] if task.regression else []
    lines = [
        f"  {entry.name!r}: {entry.before:.1f} before, {entry.after:.1f} after"
        for entry in classes
        if entry.after < entry.before
    ]
    collisions = task.collisions or []
    lines += [
        f"The new class {entry.label!r} collides with {entry.predicted_label!r}, "
        f"which is predicted for {entry.share:.0f}% of its images."
        for entry in collisions[:MAX_LISTED_CLASSES]
    ]
    if collisions[MAX_LISTED_CLASSES:]:
        lines.append(f"results.json lists all {len(collisions)} collisions.")
    return lines


def _join_metrics(metrics: dict[str, float | None]) -> str:
    return "   ".join(f"{name} {value:.2f}" for name, value in metrics.items() if value is not None)
