"""CODA-Prompt: continual decomposed attention-based prompting."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn.functional import normalize

from hf_cflat.errors import InputError
from hf_cflat.methods.base import Batch, register_method
from hf_cflat.methods.prompted import PromptedClassifier, PromptMethod
from hf_cflat.models import Backbone, Output, Preprocessing
from hf_cflat.models.heads import disable_autocast
from hf_cflat.validation import COUNT, NON_NEGATIVE, check_ranges


@dataclass
class CodaPromptOptions:
    """The options of CODA-Prompt.

    Args:
        components_per_task: The number of prompt components that each task adds to each prompted block.
        prompted_blocks: The number of first blocks that get a prompt.
        prefix_length: The number of keys, and of values, that a prompt adds. The paper's prompt length counts both.
        orthogonality_weight: λ, the weight of the penalty on components that are not orthonormal.
    """

    components_per_task: int = 10
    prompted_blocks: int = 5
    prefix_length: int = 4
    orthogonality_weight: float = 0.0

    def __post_init__(self) -> None:
        sizes = dict.fromkeys(("components_per_task", "prompted_blocks", "prefix_length"), COUNT)
        check_ranges(self, **sizes, orthogonality_weight=NON_NEGATIVE)


class ComponentVectors(nn.Module):
    """One vector for each component of each block. Only those of the latest task train.

    Args:
        block_count: The number of prompted blocks.
        width: The size of a vector.
    """

    finished: Tensor

    def __init__(self, block_count: int, width: int) -> None:
        super().__init__()
        self.register_buffer("finished", torch.zeros(block_count, 0, width))
        self.latest = nn.Parameter(torch.zeros(block_count, 0, width))

    def forward(self) -> Tensor:
        """Return the vectors of all tasks: blocks × components × width."""
        return torch.cat([self.finished, self.latest], 1)

    def add_components(self, count: int, generator: torch.Generator) -> None:
        """Freeze all vectors, and append random orthonormal ones that are orthogonal to the last `width - count`.

        Args:
            count: The number of new components of each block, at most `width`.
            generator: The source of the new vectors.
        """
        self.finished = self().detach()
        block_count, _, width = self.finished.shape
        vectors = torch.cat([self.finished.cpu(), torch.randn(block_count, count, width, generator=generator)], 1)
        basis, triangle = torch.linalg.qr(vectors[:, -width:].mT.double())
        basis *= triangle.diagonal(dim1=1, dim2=2).sign()[:, None]  # The signs of Gram-Schmidt, which are continuous.
        self.latest = nn.Parameter(basis.mT[:, -count:].float().contiguous())


@disable_autocast
def compute_orthogonality_penalty(vectors: Tensor) -> Tensor:
    """Return the mean square of VVᵀ - I, summed over the blocks.

    Args:
        vectors: V, of shape (blocks, components, width).
    """
    identity = torch.eye(vectors.shape[1], device=vectors.device)
    return (vectors @ vectors.mT - identity).square().mean((1, 2)).sum()


class CodaPromptClassifier(PromptedClassifier):
    """A block's prompt is a sum of components, weighted by the cosine between their key and the attended query.

    Args:
        backbone: A ViT.
        preprocessing: The backbone's image preprocessing.
        options: The sizes of the prompts.
    """

    method_name = "coda_prompt"

    def __init__(self, backbone: Backbone, preprocessing: Preprocessing, options: CodaPromptOptions) -> None:
        super().__init__(backbone, preprocessing, options)
        self.check_prefixed_blocks(options.prompted_blocks, "prompted_blocks")
        if options.components_per_task > backbone.width:
            raise InputError(
                f"components_per_task={options.components_per_task} exceeds the model's {backbone.width} features, "
                "so their keys cannot be orthogonal. Lower it in method_options."
            )
        prompt_size = 2 * options.prefix_length * self.transformer.token_width
        self.prompts = ComponentVectors(options.prompted_blocks, prompt_size)
        self.keys = ComponentVectors(options.prompted_blocks, backbone.width)
        self.attention_vectors = ComponentVectors(options.prompted_blocks, backbone.width)

    def expand_for_task(self, generator: torch.Generator, head_generator: torch.Generator | None) -> None:
        for vectors in (self.prompts, self.keys, self.attention_vectors):
            vectors.add_components(self.options.components_per_task, generator)
        self.expand_head(self.backbone.width, head_generator)

    @disable_autocast
    def compute_prefixes(self, queries: Tensor) -> Tensor:
        """Return the prompts: blocks × batch × (keys, values) × length × width.

        Args:
            queries: The features of the ViT without prompts.
        """
        attention_vectors = self.attention_vectors()
        # cos(q ⊙ A, K) as two matrix products, without a tensor of shape (batch, components, width).
        dot_products = queries @ (attention_vectors * normalize(self.keys(), dim=2)).mT
        squared_norms = queries.square() @ attention_vectors.square().mT
        weights = dot_products * squared_norms.clamp(min=1e-24).rsqrt()
        return (weights @ self.prompts()).unflatten(2, (2, self.options.prefix_length, -1))

    def forward_with_prompts(self, tokens: Tensor, queries: Tensor, is_training: bool) -> Output:
        features = self.transformer.compute_features(tokens, prefixes=self.compute_prefixes(queries).unbind())
        penalty = None
        if is_training and self.options.orthogonality_weight:
            parts = (self.prompts, self.keys, self.attention_vectors)
            penalty = torch.stack([compute_orthogonality_penalty(vectors()) for vectors in parts]).sum()
        return Output(features, self.head(features), penalty)


@register_method("coda_prompt")
class CodaPrompt(PromptMethod):
    """Prefix tuning with prompts that are assembled from components, end to end (Smith et al., CVPR 2023)."""

    model_class = CodaPromptClassifier
    options_class = CodaPromptOptions

    def loss(self, output: Output, batch: Batch) -> Tensor:
        classification_loss = super().loss(output, batch)
        if output.auxiliary is None:
            return classification_loss
        return classification_loss + self.options.orthogonality_weight * output.auxiliary
