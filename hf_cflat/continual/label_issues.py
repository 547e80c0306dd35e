"""Reporting what the default method has found in a task's labels: suspect images, and colliding classes."""

import hashlib
import logging
from collections import Counter
from pathlib import Path

from hf_cflat.atomic import wrap_save_errors
from hf_cflat.continual.scoring import find_confusions
from hf_cflat.formats.checks import Confusion
from hf_cflat.methods.damped_lda import DampedLDA
from hf_cflat.serialization import write_json

MIN_COLLISION_SIZE = 3
MIN_COLLISION_SHARE, MIN_DOMINANT_SHARE = 25.0, 10.0
"""In percent of the class. The lower share applies if the old class accounts for `DOMINANT_FRACTION` of its errors."""
DOMINANT_FRACTION = 0.8
MAX_LOGGED_IMAGES = 5

logger = logging.getLogger("hf_cflat")


def find_collisions(method: DampedLDA) -> list[Confusion]:
    """Return the task's new classes of whose held-out images a large share is predicted as one old class.

    Args:
        method: The method, after `end_task`.
    """
    labels, predictions = method.sampled_images.labels, method.label_review.nearest_labels.numpy().copy()
    class_names = method.model.class_names
    error_counts = Counter(class_names[label] for label in labels[predictions != labels])
    is_ignored = (labels < method.task.first_label) | (predictions >= method.task.first_label)
    predictions[is_ignored] = labels[is_ignored]

    def is_collision(confusion: Confusion) -> bool:
        is_dominant = confusion.image_count >= DOMINANT_FRACTION * error_counts[confusion.label]
        min_share = MIN_DOMINANT_SHARE if is_dominant else MIN_COLLISION_SHARE
        return confusion.share >= min_share and confusion.image_count >= MIN_COLLISION_SIZE

    return list(filter(is_collision, find_confusions(predictions, labels, class_names, max_count=None)))


def write_label_issues(method: DampedLDA, path: Path) -> None:
    """Write and log the task's probably mislabeled images. Without any, delete the file of an earlier attempt.

    Args:
        method: The method, after `end_task`.
        path: The JSON file. It names local files, so it belongs to the run, and not to the task.
    """
    review, images, class_names = method.label_review, method.sampled_images, method.model.class_names
    issues = [
        {
            "path": images.table[row]["image"]["path"],
            "sha256": hashlib.sha256(images.encoded([row])[0]).hexdigest(),
            "label": class_names[images.labels[row]],
            "predicted_label": class_names[review.predictions[row]],
        }
        for row in review.find_suspect_rows()
    ]
    with wrap_save_errors(path):
        if not issues:
            path.unlink(missing_ok=True)
            return
        path.parent.mkdir(exist_ok=True)
    write_json(path, {"task": method.task.index, "images": issues})
    lines = [
        f"  {issue['path'] or 'SHA-256 ' + issue['sha256']}: {issue['label']!r}, predicted {issue['predicted_label']!r}"
        for issue in issues[:MAX_LOGGED_IMAGES]
    ]
    summary = f"{len(issues)} of {len(images)} training images may be mislabeled. {path} lists them. The first are:"
    logger.warning("\n".join([summary, *lines]))
