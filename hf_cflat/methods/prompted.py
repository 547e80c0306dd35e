"""The common base of L2P, DualPrompt and CODA-Prompt: a frozen ViT, whose feature is the query for its own prompts."""

from typing import ClassVar

from torch import Tensor
from torch.nn.functional import normalize

from hf_cflat.errors import InputError
from hf_cflat.methods.base import Batch, Method
from hf_cflat.models import Backbone, Classifier, Output, Preprocessing
from hf_cflat.models.heads import disable_autocast


@disable_autocast
def compute_similarities(queries: Tensor, keys: Tensor) -> Tensor:
    """Return the cosine similarity of each query to each key, in fp32.

    Args:
        queries: One row per image.
        keys: One row per prompt.
    """
    return normalize(queries) @ normalize(keys).T


class PromptedClassifier(Classifier):
    """Runs a frozen ViT twice: without prompts for the query, and then with the prompts that the query selects.

    Args:
        backbone: A ViT.
        preprocessing: The backbone's image preprocessing.
        options: The method's options.
    """

    is_transformers_native = False
    num_frozen_encoders = 1
    method_name: ClassVar[str]
    """The name of the method, for error messages."""

    def __init__(self, backbone: Backbone, preprocessing: Preprocessing, options: object) -> None:
        super().__init__(backbone, preprocessing, options)
        self.transformer = self.freeze(self.backbone).require_transformer(self.method_name)

    def check_prefixed_blocks(self, block_count: int, option_names: str) -> None:
        """Raise `InputError` unless the first blocks of the ViT can take prefixes.

        Args:
            block_count: The number of blocks that get a prefix.
            option_names: The options that determine `block_count`, for the error message.
        """
        blocks = self.transformer.blocks
        if block_count > len(blocks):
            raise InputError(
                f"{option_names}={block_count} exceeds the model's {len(blocks)} blocks. Lower it in method_options."
            )
        if not all(map(self.transformer.layout.supports_prefix, blocks)):
            raise InputError(
                f"{self.method_name} needs plain attention, and this model's has normalization or gates of its own. "
                "Change the model or the method."
            )

    def precompute_batch_features(self, pixel_values: Tensor) -> list[Tensor]:
        tokens = self.transformer.embed(pixel_values)
        return [tokens, self.transformer.compute_features(tokens)]

    def compute_frozen_features(self, pixel_values: Tensor, first: int) -> list[Tensor]:
        return [] if first else self.precompute_batch_features(pixel_values)[1:]

    def classify(self, frozen_features: list[Tensor], pixel_values: Tensor) -> Output:
        return self.forward_with_prompts(self.transformer.embed(pixel_values), frozen_features[0], is_training=False)

    def compute_training_output(self, pixel_values: Tensor, shared: list[Tensor]) -> Output:
        return self.forward_with_prompts(shared[0], shared[1], is_training=True)

    def forward_with_prompts(self, tokens: Tensor, queries: Tensor, is_training: bool) -> Output:
        """Return the output of the ViT with prompts.

        Args:
            tokens: The input of the first block.
            queries: The features of the ViT without prompts.
            is_training: Whether the output is for the loss, and not a prediction.
        """
        raise NotImplementedError


class PromptMethod(Method):
    """Trains the prompts and the head of a `PromptedClassifier` on the task's own logits."""

    takes_lora = False
    takes_known_classes = needs_two_classes = True
    fixed_learning_rates: ClassVar = {"adam": (1e-2, 6e-3), "sgd": (0.1, 0.03)}


class KeyMatchingMethod(PromptMethod):
    """Also maximizes `auxiliary`, each query's similarity to its selected keys, weighted by the option `key_weight`."""

    def loss(self, output: Output, batch: Batch) -> Tensor:
        assert output.auxiliary is not None
        return super().loss(output, batch) - self.options.key_weight * output.auxiliary.mean()
