"""DualPrompt: complementary prompting."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from hf_cflat.methods.base import register_method
from hf_cflat.methods.prompted import KeyMatchingMethod, PromptedClassifier, compute_similarities
from hf_cflat.models import Backbone, Output, Preprocessing
from hf_cflat.models.heads import create_uniform_parameter
from hf_cflat.validation import COUNT, NON_NEGATIVE, check_ranges


@dataclass
class DualPromptOptions:
    """The options of DualPrompt.

    Args:
        general_blocks: The number of first blocks that get the general prompt.
        expert_blocks: The number of following blocks that get an expert prompt.
        general_length: The number of keys, and of values, that the general prompt adds to a block's attention.
        expert_length: The same for an expert prompt.
        key_weight: The weight of the loss that moves a task's key towards its queries.
    """

    general_blocks: int = 2
    expert_blocks: int = 3
    general_length: int = 5
    expert_length: int = 5
    key_weight: float = 0.1

    def __post_init__(self) -> None:
        sizes = dict.fromkeys(("general_blocks", "expert_blocks", "general_length", "expert_length"), COUNT)
        check_ranges(self, **sizes, key_weight=NON_NEGATIVE)


class DualPromptClassifier(PromptedClassifier):
    """A general prompt for all tasks, and an expert prompt and a key for each. Only the latest expert trains.

    Args:
        backbone: A ViT.
        preprocessing: The backbone's image preprocessing.
        options: The sizes of the prompts.
    """

    method_name = "dualprompt"
    finished_prompts: Tensor
    """The expert prompts of the earlier tasks: tasks × blocks × (keys, values) × length × width."""
    finished_keys: Tensor

    def __init__(self, backbone: Backbone, preprocessing: Preprocessing, options: DualPromptOptions) -> None:
        super().__init__(backbone, preprocessing, options)
        self.check_prefixed_blocks(options.general_blocks + options.expert_blocks, "general_blocks + expert_blocks")

    def expand_for_task(self, generator: torch.Generator, head_generator: torch.Generator | None) -> None:
        options, width = self.options, self.transformer.token_width
        if len(self.task_sizes) == 1:
            general_shape = (options.general_blocks, 2, options.general_length, width)
            expert_shape = (options.expert_blocks, 2, options.expert_length, width)
            self.general_prompt = create_uniform_parameter(general_shape, 1, generator)
            self.expert_prompt = create_uniform_parameter(expert_shape, 1, generator)
            self.register_buffer("finished_prompts", torch.zeros(0, *expert_shape))
            self.register_buffer("finished_keys", torch.zeros(0, self.backbone.width))
        else:  # The new expert starts from the previous one's values.
            self.finished_prompts, self.finished_keys = (tensor.detach() for tensor in self._stack_experts())
        self.key: nn.Parameter = create_uniform_parameter((self.backbone.width,), 1, generator)
        self.expand_head(self.backbone.width, head_generator)

    def _stack_experts(self) -> tuple[Tensor, Tensor]:
        prompts = torch.cat([self.finished_prompts, self.expert_prompt[None]])
        return prompts, torch.cat([self.finished_keys, self.key[None]])

    def forward_with_prompts(self, tokens: Tensor, queries: Tensor, is_training: bool) -> Output:
        prompts, keys = (self.expert_prompt[None], self.key[None]) if is_training else self._stack_experts()
        similarities, task_indices = compute_similarities(queries, keys).max(1)
        expert_prefixes = prompts if is_training else prompts[task_indices]
        prefixes = [*self.general_prompt[None].unbind(1), *expert_prefixes.unbind(1)]
        features = self.transformer.compute_features(tokens, prefixes=prefixes)
        return Output(features, self.head(features), similarities)


@register_method("dualprompt")
class DualPrompt(KeyMatchingMethod):
    """Prefix tuning with a general prompt, and an expert prompt that the query selects (Wang et al., ECCV 2022)."""

    model_class = DualPromptClassifier
    options_class = DualPromptOptions
