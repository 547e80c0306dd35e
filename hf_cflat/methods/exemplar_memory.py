"""The exemplar memory of iCaRL (Rebuffi et al., CVPR 2017), filled by herding."""

from collections.abc import Mapping
from functools import partial
from itertools import accumulate, pairwise
from operator import itemgetter

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import normalize

from hf_cflat.data import LabeledImages, Task
from hf_cflat.data.augmentation import HEADROOM
from hf_cflat.data.chunks import chunk_by_class
from hf_cflat.data.image_codec import reencode_image
from hf_cflat.methods.base import Encode


def select_by_herding(unit_features: Tensor, quota: int) -> list[int]:
    """Return row indices, each chosen greedily to bring the mean of the selected rows nearest to the mean of all.

    Args:
        unit_features: One row of norm 1 per image.
        quota: The maximum number of rows to select.
    """
    features = unit_features.double()
    mean = features.mean(0)
    residual = mean.clone()
    is_selected = torch.zeros_like(features[:, 0], dtype=torch.bool)
    selected_rows = []
    for _ in range(min(quota, len(features))):
        # All rows have norm 1, so the nearest to the residual has the largest dot product with it.
        row = (features @ residual).masked_fill_(is_selected, -torch.inf).argmax(0, keepdim=True)
        is_selected.index_fill_(0, row, True)
        residual += mean - features.index_select(0, row)[0]
        selected_rows.append(row)
    return torch.cat(selected_rows).tolist()


class ExemplarMemory:
    """Training images of each known class, in herding order. Each is re-encoded from its pixels, without metadata.

    Args:
        image_size: The side of the model's input, in pixels. Exemplars are downscaled to a multiple of it.
    """

    def __init__(self, image_size: int) -> None:
        self.max_side = HEADROOM * image_size
        self.by_class: list[list[bytes]] = []
        self.task_counts: list[int] = []
        """For each class, the number of tasks that had images of it. They share its quota equally."""
        self._is_reencoded = True

    def get_images(self) -> LabeledImages:
        """Return all exemplars, ordered by class."""
        labels = [label for label, exemplars in enumerate(self.by_class) for _ in exemplars]
        return LabeledImages.from_encoded([image for exemplars in self.by_class for image in exemplars], labels)

    def update(self, task: Task, quota: int, encode: Encode, device: torch.device | str = "cpu") -> Tensor:
        """Add exemplars from a task, and truncate every class to `quota`.

        Args:
            task: The task that has just been trained.
            quota: The maximum number of exemplars of one class.
            encode: Computes the features for herding.
            device: The device on which herding runs.

        Returns:
            For each class, the normalized mean of its exemplars' normalized features.
        """
        self.by_class = [exemplars[:quota] for exemplars in self.by_class]
        self._reencode_loaded_exemplars()
        self.by_class += [[] for _ in task.labels]
        self.task_counts += [0] * len(task.labels)
        means = {}
        for chunk in chunk_by_class(task.train, quota):
            features = normalize(encode(chunk))
            for label in np.unique(chunk.labels).tolist():
                rows = np.flatnonzero(chunk.labels == label)
                rows = rows[select_by_herding(features[rows].to(device), quota)]
                self._add_exemplars(label, self._reencode_images(chunk, rows.tolist()), quota)
                means[label] = features[rows].mean(0)
        if task.first_label:
            images = self.get_images()
            old_images = images.select(np.flatnonzero(images.labels < task.first_label))
            features = normalize(encode(old_images))
            means |= {label: features[old_images.labels == label].mean(0) for label in range(task.first_label)}
        return normalize(torch.stack([means[label] for label in range(task.labels.stop)]))

    def _add_exemplars(self, label: int, images: list[bytes], quota: int) -> None:
        """Interleave new exemplars with old ones, so that any later truncation keeps equal shares of all tasks."""
        ranked = [(rank / self.task_counts[label], image) for rank, image in enumerate(self.by_class[label], 1)]
        ranked += enumerate(images, 1)
        self.by_class[label] = [image for _, image in sorted(ranked, key=itemgetter(0))[:quota]]
        self.task_counts[label] += 1

    def _reencode_images(self, images: LabeledImages, rows: list[int]) -> list[bytes]:
        return images.map_encoded(partial(reencode_image, max_side=self.max_side), rows)

    def _reencode_loaded_exemplars(self) -> None:
        """Remove the metadata of a loaded memory that has original files. Prediction does not pay for this."""
        if self._is_reencoded:
            return
        images = self.get_images()
        for label in range(len(self.by_class)):
            self.by_class[label] = self._reencode_images(images, np.flatnonzero(images.labels == label).tolist())
        self._is_reencoded = True

    def state_dict(self) -> dict[str, Tensor]:
        """Return the exemplars as one byte tensor, with the sizes that split it into images and classes."""
        self._reencode_loaded_exemplars()
        images = [image for exemplars in self.by_class for image in exemplars]
        return {
            "bytes": torch.frombuffer(bytearray().join(images), dtype=torch.uint8),
            "image_lengths": torch.tensor([len(image) for image in images]),
            "class_sizes": torch.tensor([len(exemplars) for exemplars in self.by_class]),
            "appearances": torch.tensor(self.task_counts),
            "reencoded": torch.tensor(True),
        }

    def load_state_dict(self, state: Mapping[str, Tensor]) -> None:
        """Replace the memory's content.

        Args:
            state: The result of `state_dict`, or of `migrate_exemplars` for an earlier format version.
        """
        images = [image.numpy().tobytes() for image in state["bytes"].split(state["image_lengths"].tolist())]
        bounds = accumulate(state["class_sizes"].tolist(), initial=0)
        self.by_class = [images[start:stop] for start, stop in pairwise(bounds)]
        self.task_counts = state["appearances"].tolist()
        self._is_reencoded = bool(state["reencoded"])
