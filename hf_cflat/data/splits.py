"""One split of a dataset: its images, classes and domains."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import starmap
from typing import Self

import numpy as np

from hf_cflat.data.class_names import match_names
from hf_cflat.data.images import UNHASHED, LabeledImages, MapJobs


@dataclass(frozen=True)
class Split:
    """Labeled images, with the names of their classes and domains. Every name has at least one image.

    Args:
        images: The images, whose labels index `class_names`.
        class_names: The classes as the dataset spells them.
        domains: Each row's index into `domain_names`, or None without a `task_column`.
        domain_names: The values of the `task_column`.
        exact_class_names: Whether names match only if they are spelled identically.
        content_hashes: Each row's content hash, or `UNHASHED` until `compute_hashes` has computed it.
        excluded_hashes: For a test split, the hashes of images that earlier runs trained on. Neither these nor the
            training images of this run are scored. None disables the exclusion.
        map_jobs: Passed to `LabeledImages.compute_hashes`.
    """

    images: LabeledImages
    class_names: list[str]
    domains: np.ndarray | None = None
    domain_names: list[str] = field(default_factory=list)
    exact_class_names: bool = False
    content_hashes: np.ndarray = field(default_factory=lambda: np.empty(0, dtype=np.int64))
    excluded_hashes: np.ndarray | None = None
    map_jobs: MapJobs = starmap

    def __post_init__(self) -> None:
        if not len(self.content_hashes):
            object.__setattr__(self, "content_hashes", np.full(len(self.images), UNHASHED, dtype=np.int64))

    def match_class_names(self, known_names: Sequence[str]) -> dict[str, str]:
        """Map each of `class_names` to a known name, or else to the most frequent equivalent spelling.

        Args:
            known_names: The classes of a model or of another split.
        """
        image_counts = np.bincount(self.images.labels, minlength=len(self.class_names))
        by_frequency = [self.class_names[label] for label in np.argsort(-image_counts, kind="stable")]
        return match_names(by_frequency, known_names, self.exact_class_names)

    def relabel(self, class_names: Sequence[str]) -> LabeledImages:
        """Return the images with labels that index `class_names`, and -1 for any other class.

        Args:
            class_names: The classes of a model, in label order.
        """
        label_by_name = {name: label for label, name in enumerate(class_names)}
        matches = self.match_class_names(class_names)
        new_labels = np.array([label_by_name.get(matches[name], -1) for name in self.class_names], dtype=np.int64)
        return LabeledImages(self.images.table, new_labels[self.images.labels])

    def get_domain_mask(self, domains: Sequence[str]) -> np.ndarray:
        """Return whether each row is in one of `domains`.

        Args:
            domains: The domains' names. An empty sequence selects every row.
        """
        if not domains:
            return np.ones(len(self.images), dtype=bool)
        # A spelling that this split has is never matched to another of its domains.
        names = set(match_names(domains, self.domain_names, self.exact_class_names).values())
        return np.array([name in names for name in self.domain_names], dtype=bool)[self.domains]

    def compute_hashes(self, rows: np.ndarray | None = None) -> np.ndarray:
        """Return the content hashes of images. Each is computed once.

        Args:
            rows: The row indices. None selects every row.
        """
        rows = np.arange(len(self.images)) if rows is None else rows
        missing_rows = rows[self.content_hashes[rows] == UNHASHED]
        self.content_hashes[missing_rows] = self.images.compute_hashes(missing_rows.tolist(), self.map_jobs)
        return self.content_hashes[rows]

    def select(self, rows: np.ndarray) -> Self:
        """Return a subset, without the class and domain names that it does not use.

        Args:
            rows: The row indices.
        """
        images = self.images.select(rows)
        labels, class_names = _drop_unused_names(images.labels, self.class_names)
        images = LabeledImages(images.table, labels)
        subset = replace(self, images=images, class_names=class_names, content_hashes=self.content_hashes[rows])
        if self.domains is not None:
            domains, domain_names = _drop_unused_names(self.domains[rows], self.domain_names)
            subset = replace(subset, domains=domains, domain_names=domain_names)
        return subset


def _drop_unused_names(indices: np.ndarray, names: list[str]) -> tuple[np.ndarray, list[str]]:
    used_indices, new_indices = np.unique(indices, return_inverse=True)
    return new_indices.astype(np.int64), [names[index] for index in used_indices]
