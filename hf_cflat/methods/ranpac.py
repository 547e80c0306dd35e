"""RanPAC: random projections and ridge regression."""

from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor
from torch.nn.functional import one_hot, pad

from hf_cflat.data import Task, in_chunks
from hf_cflat.formats.migrations import migrate_ridge_statistics
from hf_cflat.methods.adapted import AdaptedClassifier, FirstTaskAdapterMethod
from hf_cflat.methods.base import Encode, register_method
from hf_cflat.models import Output
from hf_cflat.models.heads import disable_autocast
from hf_cflat.serialization import read_tensors, write_tensors
from hf_cflat.validation import COUNT, check_ranges

STATISTICS_NAME = "ridge_statistics.safetensors"
PENALTIES = [10.0**power for power in range(-8, 9)]


@dataclass
class ProjectionOptions:
    """The options of RanPAC.

    Args:
        adapter_width: The bottleneck width of an adapter.
        projection_width: The number of random features. Each task directory stores 8 × its square in bytes.
    """

    adapter_width: int = 64
    projection_width: int = 10_000

    def __post_init__(self) -> None:
        check_ranges(self, adapter_width=COUNT, projection_width=COUNT)


class ProjectingClassifier(AdaptedClassifier):
    """One adapter set, a fixed random projection with a ReLU, and a head that is solved in closed form."""

    projection: Tensor

    def expand_for_task(self, generator: torch.Generator, head_generator: torch.Generator | None) -> None:
        width = self.options.projection_width
        if len(self.task_sizes) == 1:
            self.add_adapters(generator)
            self.register_buffer("projection", torch.randn(self.backbone.width, width, generator=generator))
        self.expand_solved_head(width)

    @disable_autocast
    def project_features(self, features: Tensor) -> Tensor:
        """Return the random features.

        Args:
            features: The backbone's features, in fp32.
        """
        return (features @ self.projection).relu()

    def classify(self, frozen_features: list[Tensor], pixel_values: Tensor) -> Output:
        return Output(frozen_features[0], self.head(self.project_features(frozen_features[0])))


def compute_validation_errors(hidden: Tensor, targets: Tensor) -> Tensor:
    """Return, for each of `PENALTIES`, the mean squared error on the last fifth of the rows of a fit to the rest.

    One eigendecomposition serves all penalties.

    Args:
        hidden: The random features, one row per image.
        targets: The one-hot labels.
    """
    split = len(hidden) * 4 // 5
    train, held_out = hidden[:split], hidden[split:]
    if split < hidden.shape[1]:
        values, vectors = torch.linalg.eigh(train @ train.T)
        left, right = held_out @ train.T @ vectors, vectors.T @ targets[:split]
    else:
        values, vectors = torch.linalg.eigh(train.T @ train)
        left, right = held_out @ vectors, vectors.T @ (train.T @ targets[:split])
    predictions = (left @ (right / (values.clamp(min=0)[:, None] + penalty)) for penalty in PENALTIES)
    return torch.stack([(prediction - targets[split:]).square().mean() for prediction in predictions])


def select_penalty(hidden: Tensor, targets: Tensor) -> float:
    """Return the largest of the penalties with the lowest validation error.

    Args:
        hidden: The random features, one row per image, in random order.
        targets: The one-hot labels.
    """
    errors = compute_validation_errors(hidden, targets).tolist()
    return max(penalty for penalty, error in zip(PENALTIES, errors, strict=True) if error == min(errors))


def solve_ridge(gram: Tensor, correlation: Tensor, penalty: float) -> Tensor:
    """Return (G + λI)⁻¹Q. While rounding leaves G + λI indefinite, λ is multiplied by ten.

    Args:
        gram: G, the Gram matrix of the random features.
        correlation: Q, the product of the random features and the one-hot labels.
        penalty: λ.
    """
    regularized = gram.clone()
    regularized.diagonal().add_(penalty)
    factor, failed = torch.linalg.cholesky_ex(regularized)
    if not failed:
        return torch.cholesky_solve(correlation, factor)
    del regularized, factor
    return solve_ridge(gram, correlation, 10 * penalty)


@register_method("ranpac")
class RanPAC(FirstTaskAdapterMethod):
    """Adapters trained on the first task, then ridge regression on wide random features (McDonnell et al., 2023)."""

    model_class = ProjectingClassifier
    options_class = ProjectionOptions
    takes_known_classes = True
    files = (STATISTICS_NAME,)

    def begin_task(self, task: Task, generator: torch.Generator) -> None:
        super().begin_task(task, generator)
        self.shuffled_rows = torch.randperm(len(task.train), generator=generator)
        if not task.first_label:
            width = self.options.projection_width
            self.gram, self.correlation = (torch.zeros(width, size, dtype=torch.float64) for size in (width, 0))

    @torch.no_grad()
    def end_task(self, encode: Encode) -> None:
        super().end_task(encode)
        device = self.model.head.weight.device
        gram, correlation = self.gram.to(device), pad(self.correlation, (0, len(self.task.labels))).to(device)
        for chunk_index, chunk in enumerate(in_chunks(self.task.train.select(self.shuffled_rows.numpy()))):
            # In fp64, or rounding errors would exceed the small penalties.
            hidden = self.model.project_features(encode(chunk).to(device)).double()
            targets = one_hot(torch.from_numpy(chunk.labels).to(device), self.task.labels.stop).double()
            # The first chunk is a random sample of the task, and all of it in the published settings.
            if chunk_index == 0 and self._can_select_penalty(hidden):
                self.penalty = select_penalty(hidden, targets)
            gram.addmm_(hidden.T, hidden)
            correlation.addmm_(hidden.T, targets)
            del hidden
        self.model.head.weight.copy_(solve_ridge(gram, correlation, self.penalty).T)
        self.gram, self.correlation = gram.cpu(), correlation.cpu()

    def _can_select_penalty(self, hidden: Tensor) -> bool:
        """The penalty applies to all classes, so a task of one class, or a very small task, must not select it."""
        if self.task.index == 0:
            return True
        is_large = hidden.norm().item() ** 2 >= self.gram.trace() / self.task.index / 2
        return bool(is_large) and len(self.task.present_labels) > 1

    def save(self, directory: Path) -> None:
        penalty = torch.tensor(self.penalty, dtype=torch.float64)
        write_tensors(
            directory / STATISTICS_NAME, {"gram": self.gram, "correlation": self.correlation, "penalty": penalty}
        )

    def load(self, directory: Path) -> None:
        statistics = migrate_ridge_statistics(read_tensors(directory / STATISTICS_NAME), self.model.head.weight)
        self.gram, self.correlation = statistics["gram"], statistics["correlation"]
        self.penalty = statistics["penalty"].item()
