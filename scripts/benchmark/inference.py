"""`evaluate` and `predict` against a batched upstream `pipeline`, on the same files and in the same precision."""

from collections.abc import Callable, Iterator
from contextlib import redirect_stdout
from functools import partial
from pathlib import Path

import torch
from transformers import pipeline

from hf_cflat import ContinualLearner
from hf_cflat.continual.inference import make_encoder
from hf_cflat.data import read_test
from scripts.benchmark.timing import format_ratio, measure_seconds
from scripts.benchmark.workload import Row, Workload

HEADER = ["Workload", "Call", "Images/s", "× pipeline"]


def measure_inference(workload: Workload) -> Iterator[Row]:
    """Yield a row for each call. Only `evaluate` includes finding, hashing and verifying the files.

    Args:
        workload: The model and the data, whose test images are written to files.
    """
    with workload.create_config(method="damped_lda", num_tasks=1, method_options={"train_backbone": False}) as args:
        learner = ContinualLearner(args)
        with redirect_stdout(None):
            learner.train()
        directory, split = Path(str(args.output_dir), "files"), read_test(None, args)
        images = split.relabel(learner.model.class_names)
        images = images.select((images.labels >= 0).nonzero()[0])
        paths = []
        for row, file in enumerate(images.encoded(range(len(images)))):
            path = directory / learner.model.class_names[images.labels[row]] / f"{row}.jpg"
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(file)
            paths.append(str(path))

        def create_pipeline(dtype: torch.dtype) -> Callable[[], object]:
            task_directory = str(Path(str(args.output_dir), "task-0"))
            classifier = pipeline("image-classification", task_directory, device=args.device, dtype=dtype)
            return partial(classifier, paths, batch_size=args.per_device_eval_batch_size, top_k=1)

        calls: dict[str, Callable[[], object]] = {
            "pipeline": create_pipeline(torch.bfloat16 if args.bf16 else torch.float32),
            "feature extraction": partial(make_encoder(learner.model, learner.args), images),
            "evaluate": partial(learner.evaluate, directory),
            "pipeline, fp32": create_pipeline(torch.float32),
            "predict, fp32": partial(learner.predict, paths),
        }
        warmup_turn, *turns = (
            {name: measure_seconds(call) for name, call in calls.items()} for _ in range(1 + workload.turn_count)
        )
    for name in warmup_turn:
        baseline = "pipeline, fp32" if name.endswith("fp32") else "pipeline"
        seconds, baseline_seconds = ([turn[key] for turn in turns] for key in (name, baseline))
        speedup = "" if name == baseline else format_ratio(baseline_seconds, seconds)
        yield [workload.name, name, f"{len(paths) * len(turns) / sum(seconds):.0f}", speedup]
