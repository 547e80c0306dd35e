"""L2P: learning to prompt."""

from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from hf_cflat.errors import InputError
from hf_cflat.methods.base import register_method
from hf_cflat.methods.prompted import KeyMatchingMethod, PromptedClassifier, compute_similarities
from hf_cflat.models import Output
from hf_cflat.models.heads import create_uniform_parameter
from hf_cflat.validation import COUNT, NON_NEGATIVE, check_ranges


@dataclass
class PromptOptions:
    """The options of L2P.

    Args:
        pool_size: The number of prompts in the pool.
        prompt_length: The number of tokens in a prompt.
        prompts_per_image: The number of prompts selected for each image.
        key_weight: The weight of the loss that moves the selected keys towards their queries.
    """

    pool_size: int = 10
    prompt_length: int = 5
    prompts_per_image: int = 5
    key_weight: float = 0.1

    def __post_init__(self) -> None:
        check_ranges(self, pool_size=COUNT, prompt_length=COUNT, prompts_per_image=COUNT, key_weight=NON_NEGATIVE)
        if self.prompts_per_image > self.pool_size:
            raise InputError(
                f"prompts_per_image={self.prompts_per_image} exceeds pool_size={self.pool_size}. Lower it."
            )


class PromptPoolClassifier(PromptedClassifier):
    """A pool of prompts. Those whose keys are nearest to the query are added to the image's tokens."""

    method_name = "l2p"

    def expand_for_task(self, generator: torch.Generator, head_generator: torch.Generator | None) -> None:
        pool_size, width = self.options.pool_size, self.transformer.token_width
        if len(self.task_sizes) == 1:
            self.prompts = create_uniform_parameter((pool_size, self.options.prompt_length, width), 1, generator)
            self.keys = create_uniform_parameter((pool_size, self.backbone.width), 1, generator)
        self.expand_head(width, head_generator)

    def forward_with_prompts(self, tokens: Tensor, queries: Tensor, is_training: bool) -> Output:
        similarities = compute_similarities(queries, self.keys)
        prompt_count = self.options.prompts_per_image
        prompt_indices = similarities.topk(prompt_count).indices
        if is_training:
            # The batch votes. At test time that would make a prediction depend on the rest of its batch.
            votes = torch.zeros_like(similarities).scatter_(1, prompt_indices, 1).sum(0)
            prompt_indices = votes.argsort(descending=True, stable=True)[:prompt_count].expand_as(prompt_indices)
        prompts = torch.embedding(self.prompts.flatten(1), prompt_indices).view(len(tokens), -1, tokens.shape[2])
        prompts = prompts + self.transformer.layout.get_cls_position_embedding(self.backbone.network)
        tokens = torch.cat([tokens[:, :1], prompts, tokens[:, 1:]], 1)
        prompt_outputs = self.transformer.run_blocks(tokens, slice(1, 1 + prompts.shape[1]))
        features = self.transformer.final_norm(prompt_outputs).float().mean(1)
        return Output(features, self.head(features), similarities.gather(1, prompt_indices).sum(1))


@register_method("l2p")
class L2P(KeyMatchingMethod):
    """Learning to Prompt (Wang et al., CVPR 2022): a frozen ViT, and one pool of prompts for all tasks."""

    model_class = PromptPoolClassifier
    options_class = PromptOptions
    fixed_learning_rates: ClassVar = {"adam": (3e-2, 6e-3), "sgd": (0.1, 0.03)}
