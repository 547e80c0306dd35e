"""EASE: expandable subspace ensemble."""

from dataclasses import dataclass
from itertools import accumulate

import torch
from torch import Tensor, nn
from torch.nn.functional import normalize

from hf_cflat.methods.adapted import AdaptedClassifier, AdapterMethod
from hf_cflat.methods.base import Encode, register_method
from hf_cflat.models import Output
from hf_cflat.models.heads import disable_autocast
from hf_cflat.validation import COUNT, NON_NEGATIVE, check_ranges


@dataclass
class EaseOptions:
    """The options of EASE.

    Args:
        adapter_width: The bottleneck width of an adapter.
        other_tasks_weight: α, the total weight of the other tasks' adapters in a class's score.
        plain_weight: β, the weight of the ViT without adapters in a class's score.
    """

    adapter_width: int = 64
    other_tasks_weight: float = 0.1
    plain_weight: float = 0.0

    def __post_init__(self) -> None:
        check_ranges(self, adapter_width=COUNT, other_tasks_weight=NON_NEGATIVE, plain_weight=NON_NEGATIVE)


class SubspaceClassifier(AdaptedClassifier):
    """Scores a class by the weighted cosine similarity to its prototype under each task's adapters."""

    prototypes: Tensor
    """Classes × encoders × width."""

    def list_encoder_adapters(self) -> list[nn.ModuleList | None]:
        return [None, *self.adapter_sets] if self.options.plain_weight else list(self.adapter_sets)

    def expand_for_task(self, generator: torch.Generator, head_generator: torch.Generator | None) -> None:
        self.add_adapters(generator)
        prototypes = torch.zeros(len(self.class_names), self.num_frozen_encoders, self.backbone.width)
        if len(self.task_sizes) > 1:
            prototypes[: len(self.prototypes), :-1] = self.prototypes
        self.register_buffer("prototypes", prototypes)

    def classify(self, frozen_features: list[Tensor], pixel_values: Tensor) -> Output:
        features = torch.stack(frozen_features, 1)
        return Output(features.flatten(1), self._compute_scores(features))

    @disable_autocast
    def _compute_scores(self, features: Tensor) -> Tensor:
        task_count = len(self.task_sizes)
        own_task = torch.eye(task_count).repeat_interleave(torch.tensor(self.task_sizes), 0)
        weights = own_task + (1 - own_task) * self.options.other_tasks_weight / max(task_count - 1, 1)
        if self.options.plain_weight:
            weights = nn.functional.pad(weights, (1, 0), value=self.options.plain_weight)
        weighted = normalize(self.prototypes, dim=2) * weights.to(features.device)[..., None]
        return normalize(features, dim=2).flatten(1) @ weighted.flatten(1).T


def complete_prototypes(prototypes: Tensor, task_sizes: list[int]) -> None:
    """Estimate, in place, each class's prototypes under the adapters of later tasks, which never saw its images.

    An estimate is the mean of the prototypes of the classes that were measured under both adapter sets, weighted by
    their similarity to the class under its own set.

    Args:
        prototypes: Classes × tasks × width.
        task_sizes: The number of classes in each task.
    """
    starts = list(accumulate(task_sizes, initial=0))
    for later_task in range(1, len(task_sizes)):
        measured = prototypes[starts[later_task] :]
        for own_task in range(later_task):
            classes = prototypes[starts[own_task] : starts[own_task + 1]]
            similarities = normalize(classes[:, own_task]) @ normalize(measured[:, own_task]).T
            classes[:, later_task] = similarities.softmax(1) @ measured[:, later_task]


@register_method("ease")
class EASE(AdapterMethod):
    """Expandable subspace ensemble (Zhou et al., CVPR 2024): a set of adapters for each task."""

    model_class = SubspaceClassifier
    options_class = EaseOptions

    def end_task(self, encode: Encode) -> None:
        super().end_task(encode)
        prototypes, task_sizes = self.model.prototypes, self.model.task_sizes
        measured = prototypes[self.task.first_label :]
        means = (self.compute_class_sums(encode) / self.count_class_images()[:, None])[self.task.first_label :]
        measured.copy_(means.view_as(measured))
        complete_prototypes(prototypes[:, -len(task_sizes) :], task_sizes)
