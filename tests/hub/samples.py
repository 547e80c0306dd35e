"""Small uploads that need no training."""

from hf_cflat.formats.results import HEAD, Results, Scores, TaskRecord
from hf_cflat.hub import TaskUpload
from hf_cflat.serialization import serialize_json

EXEMPLARS_NAME = "exemplars.safetensors"


def make_upload(directory, task_count=1, names="abcdef", trigger_rate=0.5, **changes):
    """Task t adds the class `names[t]`, and has the accuracy 90 - 10 * t and the balanced accuracy 80 - 10 * t."""
    accuracies = [90.0 - 10 * index for index in range(task_count)]
    matrix = [[accuracy] * (index + 1) for index, accuracy in enumerate(accuracies)]
    history = [
        TaskRecord(class_names=[name], scores={HEAD: Scores(accuracy=row[0], task_accuracies=row)})
        for name, row in zip(names, matrix, strict=False)
    ]
    settings = {"method": "icarl", "rule": "turbo", "model_name_or_path": "a local checkpoint", "seed": task_count}
    results = Results(
        accuracies=accuracies,
        last_accuracy=accuracies[-1],
        balanced_accuracies=[accuracy - 10 for accuracy in accuracies],
        last_balanced_accuracy=accuracies[-1] - 10,
        accuracy_matrix=matrix,
        trigger_rate=trigger_rate,
        tasks=[{"class_names": record.class_names} for record in history],
        config=settings | {"class_order": list(names)},
    )
    exemplars_path = directory / f"exemplars-{task_count}"
    exemplars_path.write_text(f"images {task_count}")
    manifest = {"settings": settings, "history": [record.model_dump() for record in history], "checksums": {}}
    files = {"model.safetensors": f"weights {task_count}".encode(), "learner.json": serialize_json(manifest)}
    return TaskUpload(files, {EXEMPLARS_NAME: exemplars_path}, settings, history, results, **changes)
