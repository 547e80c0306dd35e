"""Comparing the old classes' accuracy on the `regression_dataset` before and after a task."""

from hf_cflat.continual.config import ContinualConfig
from hf_cflat.continual.evaluation import evaluate_method
from hf_cflat.continual.inference import Inference
from hf_cflat.continual.view_loader import ViewLoader
from hf_cflat.data import LabeledImages
from hf_cflat.formats.checks import ClassComparison, RegressionCheck
from hf_cflat.formats.results import HEAD
from hf_cflat.methods import Method

_ROUNDING_TOLERANCE = 1e-9


def check_regression(
    method: Method,
    images: LabeledImages,
    args: ContinualConfig,
    loader: ViewLoader,
    baseline: RegressionCheck | None = None,
) -> RegressionCheck:
    """Score the model, and compare it with a baseline. Every rank must call this.

    Args:
        method: The method, with its model.
        images: Images of the old classes.
        args: The run's settings.
        loader: Loads the images.
        baseline: An earlier result on the same images, whose `before` values are kept. Default: this model.
    """
    scores = evaluate_method(method, [Inference(method.model, images, args, loader=loader)])[HEAD]
    accuracy = scores.accuracy or 0.0
    previous_accuracies = {entry.name: entry.before for entry in baseline.classes} if baseline else {}
    classes = [
        ClassComparison(name=name, before=previous_accuracies.get(name, after), after=after)
        for name, after in zip(method.model.class_names, scores.class_accuracies or (), strict=True)
        if after is not None
    ]
    before, limit = baseline.before if baseline else accuracy, args.max_accuracy_drop
    return RegressionCheck(
        before=before,
        after=accuracy,
        image_count=len(images),
        max_accuracy_drop=limit,
        failed=limit is not None and before - accuracy > limit + _ROUNDING_TOLERANCE,
        classes=sorted(classes, key=lambda entry: entry.after - entry.before),
        confusions=scores.confusions or [],
        reliability=scores.reliability or [],
    )
