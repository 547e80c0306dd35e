"""Methods that are driven by hand, without a trainer."""

import numpy as np
import torch
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis

from hf_cflat.data import LabeledImages, Task
from hf_cflat.methods import METHODS, MethodConfig
from hf_cflat.models import PreprocessingConfig, load_classifier
from tests import tiny


def create_method(name, checkpoint, **options):
    options = tiny.get_small_method_options(name).get("method_options", {}) | options
    config = MethodConfig(name, options, head_init="uniform")
    return METHODS[name](load_classifier(checkpoint, PreprocessingConfig(), config.build), config)


def begin_second_task(name, checkpoint, **options):
    method = create_method(name, checkpoint, **options)
    for task in (Task(0, 0, ["a", "b"], None, None), Task(1, 2, ["c", "d"], None, None)):
        method.begin_task(task, torch.Generator().manual_seed(task.index))
    return method


def make_task(color_dataset, index, images_per_class=3):
    """A task of two classes, whose images are in the order of `color_dataset`."""
    labels = [2 * index, 2 * index + 1]
    rows = tiny.filter_by_labels(color_dataset, labels)["train"].with_format("arrow")[: 2 * images_per_class]
    images = LabeledImages.from_entries(rows["picture"].to_pylist(), rows["kind"].to_pylist())
    return Task(index, labels[0], [str(label) for label in labels], images, None)


def preprocess(model, images):
    return torch.cat(images.preprocess(range(len(images)), model.preprocessing))


def finish_task(method):
    method.end_task(torch.no_grad()(lambda images: method.model.eval()(preprocess(method.model, images)).features))


def compute_lda_logits(features, labels, shrinkage, mean_factors=1, queries=None):
    """Return scikit-learn's logits for equal class priors, after each class has been moved by its mean's factor."""
    features, labels = features.double(), torch.as_tensor(labels)
    means = torch.stack([features[labels == label].mean(0) for label in labels.unique()])
    moved_features = features + ((mean_factors - 1) * (means - means.mean(0)))[labels]
    reference = LinearDiscriminantAnalysis(solver="lsqr", shrinkage=shrinkage).fit(moved_features, labels)
    logits = reference.decision_function(features if queries is None else queries)
    if logits.ndim == 1:
        logits = np.stack([np.zeros_like(logits), logits], 1)
    return torch.from_numpy(logits - np.log(reference.priors_)).float()
