"""EWC: elastic weight consolidation."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor, nn

from hf_cflat.data import Task
from hf_cflat.distributed import is_distributed, propagate_rank_errors
from hf_cflat.formats.migrations import match_weight_names
from hf_cflat.methods.base import Batch, Encode, register_method
from hf_cflat.methods.finetune import Finetune
from hf_cflat.methods.settings import MethodSettings
from hf_cflat.models import Classifier, Output
from hf_cflat.serialization import read_tensors, write_tensors
from hf_cflat.validation import COUNT, NON_NEGATIVE, POSITIVE, check_ranges

FISHER_NAME = "fisher.safetensors"


@dataclass
class ConsolidationOptions:
    """The options of EWC.

    Args:
        penalty_weight: λ, the weight of the penalty ½ Σ F·(θ - θ*)². Tune it: at the default learning rate, the
            weights move too little for the default to matter.
        fisher_samples: The maximum number of a task's images on which its Fisher information is estimated.
        max_fisher: The upper bound on each entry of that estimate, which keeps the penalty's curvature bounded.
    """

    penalty_weight: float = 1000.0
    fisher_samples: int = 512
    max_fisher: float = 0.01

    def __post_init__(self) -> None:
        check_ranges(self, penalty_weight=NON_NEGATIVE, fisher_samples=COUNT, max_fisher=POSITIVE)


def get_trainable_weights(model: nn.Module) -> dict[str, nn.Parameter]:
    """Return the parameters that require a gradient, by name.

    Args:
        model: Any module.
    """
    return {name: weight for name, weight in model.named_parameters() if weight.requires_grad}


class ConsolidatedClassifier(Classifier):
    """Returns EWC's penalty as `auxiliary` in training. Under FSDP, the weights are unsharded only in the forward."""

    anchor: tuple[Tensor, Tensor] | None = None
    """During a task, θ* and F: flat vectors in the order of `get_trainable_weights`."""

    def flatten_weights(self) -> Tensor:
        """Return the trainable weights as one vector, so that the penalty takes a few kernels for all of them."""
        return torch.cat([weight.flatten() for weight in get_trainable_weights(self).values()])

    def compute_training_output(self, pixel_values: Tensor, shared: list[Tensor]) -> Output:
        output = super().compute_training_output(pixel_values, shared)
        if self.anchor is None:
            return output
        previous_weights, fisher = self.anchor
        return output._replace(auxiliary=(fisher * (self.flatten_weights() - previous_weights).square()).sum() / 2)


@torch.enable_grad()
def sum_squared_scores(model: Classifier, samples: Iterable[tuple[Tensor, Tensor]]) -> dict[str, Tensor]:
    """Return an unbiased estimate of the diagonal of the Fisher information, summed over images, by weight name.

    The diagonal is Σ p·(∇log p)² over the classes. With independent signs s, it is the expected square of the gradient
    of Σ s·√p·log p at constant √p, which takes one backward pass for all classes.

    Args:
        model: The classifier, in eval mode.
        samples: Pairs of one image's `pixel_values`, as a batch, and of a sign for each class.
    """
    weights = get_trainable_weights(model)
    sums = [torch.zeros_like(weight) for weight in weights.values()]
    for pixel_values, signs in samples:
        model.train().eval()  # LeViT caches values of its weights in eval mode, with their autograd graph.
        log_probabilities = model(pixel_values).logits[0].log_softmax(0)
        objective = (signs * (log_probabilities.detach() / 2).exp() * log_probabilities).sum()
        gradients = torch.autograd.grad(objective, list(weights.values()), materialize_grads=True)
        torch._foreach_addcmul_(sums, gradients, gradients)
    return dict(zip(weights, sums, strict=True))


@register_method("ewc")
class EWC(Finetune):
    """Fine-tuning with a quadratic penalty on the change of important weights (Kirkpatrick et al., PNAS 2017).

    There is one penalty, around the previous task's weights, with the mean Fisher information of all earlier tasks.
    """

    model_class = ConsolidatedClassifier
    options_class = ConsolidationOptions
    takes_lora = False
    files = (FISHER_NAME,)

    def __init__(self, model: Classifier, config: MethodSettings) -> None:
        super().__init__(model, config)
        self.fisher: dict[str, Tensor] = {}
        """The mean over `task_count` tasks of the diagonal Fisher information, by weight name, on the CPU."""
        self.task_count = 0

    @torch.no_grad()
    def begin_task(self, task: Task, generator: torch.Generator) -> None:
        super().begin_task(task, generator)
        self.sample_rows = torch.randperm(len(task.train), generator=generator)[: self.options.fisher_samples]
        self.signs = 2.0 * torch.randint(2, (len(self.sample_rows), task.labels.stop), generator=generator) - 1
        if not self.task_count:
            return
        for name in ("head.weight", "head.bias"):
            old_rows = self.fisher[name]
            self.fisher[name] = torch.cat([old_rows, old_rows.new_zeros(len(task.labels), *old_rows.shape[1:])])
        fisher = torch.cat([self.fisher[name].flatten() for name in get_trainable_weights(self.model)])
        self.model.anchor = self.model.to(self.device).flatten_weights(), fisher.to(self.device)

    def loss(self, output: Output, batch: Batch) -> Tensor:
        classification_loss = super().loss(output, batch)
        if output.auxiliary is None:
            return classification_loss
        return classification_loss + self.options.penalty_weight * output.auxiliary

    def end_task(self, encode: Encode) -> None:
        self.model.anchor = None
        with propagate_rank_errors():
            sums = sum_squared_scores(self.model.eval(), self._iterate_samples())
        self.task_count += 1
        for name, total in sums.items():
            if is_distributed():
                torch.distributed.all_reduce(total)
            task_fisher = (total / len(self.sample_rows)).clamp(max=self.options.max_fisher).cpu()
            self.fisher[name] = self.fisher.get(name, task_fisher).lerp(task_fisher, 1 / self.task_count)

    def _iterate_samples(self) -> Iterator[tuple[Tensor, Tensor]]:
        """Yield this rank's share of the sampled images, under the test transform, with their signs."""
        share = slice(None)
        if is_distributed():
            share = slice(torch.distributed.get_rank(), None, torch.distributed.get_world_size())
        for row, signs in zip(self.sample_rows[share].tolist(), self.signs[share].to(self.device), strict=True):
            (pixel_values,) = self.task.train.preprocess([row], self.model.preprocessing)
            yield pixel_values.to(self.device), signs

    def save(self, directory: Path) -> None:
        write_tensors(directory / FISHER_NAME, self.fisher | {"task_count": torch.tensor(self.task_count)})

    def load(self, directory: Path) -> None:
        stored = read_tensors(directory / FISHER_NAME)
        self.task_count = int(stored.pop("task_count"))
        self.fisher = match_weight_names(stored, self.model.state_dict().keys())
