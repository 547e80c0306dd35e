"""Loading transformers' image classifiers, and locating their heads."""

import re
from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor, nn
from transformers import MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING, PreTrainedConfig, PreTrainedModel

from hf_cflat import compat
from hf_cflat.errors import InputError

MODEL_TYPE = "hf_cflat"
"""The model type of a saved task whose model has parts that transformers does not know."""

UNSUPPORTED_MODEL_TYPES = {
    "imagegpt": "reads color cluster ids, not pixels",
    "pp_lcnet": "returns no logits, so that a pipeline cannot run it",
    "shieldgemma2": "is a language model that reads a text prompt",
}
_OPTIONAL_WEIGHTS = re.compile(r"^(classifier|norm)\.|\.pooler\.layernorm\.|num_batches_tracked")
"""Normalizations before the head. Self-supervised checkpoints lack them, and they start as the identity."""
_HAS_TRAINED_HEAD = "_hf_cflat_has_trained_head"


def is_timm(config: PreTrainedConfig) -> bool:
    """Return whether `config` describes a timm model.

    Args:
        config: A network's config.
    """
    return config.model_type == "timm_wrapper"


def get_network_class(config: PreTrainedConfig, name: str) -> type[PreTrainedModel]:
    """Return the image classifier class for `config`. A distilled checkpoint gets the class with a single head.

    Args:
        config: The checkpoint's config.
        name: The checkpoint's name, for error messages.

    Raises:
        InputError: If the model type cannot be trained.
    """
    model_type = config.model_type
    fix = "Use another image model, such as google/vit-base-patch16-224."
    if model_type == MODEL_TYPE:
        raise InputError(f"{name} is a saved task with method-specific parts. Continue it with `hf-cflat learn`.")
    if model_type in UNSUPPORTED_MODEL_TYPES:
        raise InputError(f"{name} has the model type {model_type}, which {UNSUPPORTED_MODEL_TYPES[model_type]}. {fix}")
    if type(config) not in MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING:
        raise InputError(f"{name} is a {model_type} model, which does not classify images. {fix}")
    candidates: Any = MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING[type(config)]
    if not isinstance(candidates, tuple | list):
        return candidates
    for candidate in candidates:
        if candidate.__name__ in (config.architectures or ()) and not candidate.__name__.endswith("WithTeacher"):
            return candidate
    return candidates[0]


def find_head_names(network: Any) -> list[str]:
    """Return the names of the linear layers that produce the logits. A distilled network averages two.

    Args:
        network: An image classifier of transformers.

    Raises:
        InputError: If the logits do not come from linear layers with a bias.
    """
    if is_timm(network.config):
        owners = network.timm_model.get_classifier()
    elif network.config.model_type == "swiftformer":
        owners = (network.head, network.dist_head)
    else:
        owners = network
    module_names = {module: name for name, module in network.named_modules()}
    head_names = []
    for owner in owners if isinstance(owners, tuple) else (owners,):
        layers = [module for module in owner.modules() if isinstance(module, nn.Linear)]
        if not layers or layers[-1].bias is None or layers[-1].out_features != network.config.num_labels:
            raise InputError(
                f"{network.name_or_path} does not end in a linear layer with a bias, so classes cannot be added. "
                "Use another model, such as a ViT, DINOv2 or ResNet."
            )
        head_names.append(module_names[layers[-1]])
    return head_names


def load_network(
    source: str | None, config: PreTrainedConfig, state_dict: dict[str, Tensor] | None = None
) -> PreTrainedModel:
    """Load an image classifier in fp32. Its head may be randomly initialized; no other weight is.

    Args:
        source: A Hub id or a directory, or None if `state_dict` is given.
        config: The checkpoint's config.
        state_dict: Weights under the names that `save_pretrained` writes. With them, transformers opens no file.

    Raises:
        InputError: If the model type cannot be trained, or the checkpoint lacks a weight.
    """
    name = source or config.name_or_path or "The checkpoint"
    network_class = get_network_class(config, name)
    config.architectures = [network_class.__name__]
    config.num_labels = config.num_labels or 2  # A checkpoint without a head gets one, which marks its position.
    network, missing_names = load_weights(network_class, source, config, state_dict)
    head_prefixes = tuple(f"{head_name}." for head_name in find_head_names(network))
    validate_complete(
        name, [key for key in missing_names if not key.startswith(head_prefixes) and not _OPTIONAL_WEIGHTS.search(key)]
    )
    vars(network)[_HAS_TRAINED_HEAD] = not any(key.startswith(head_prefixes) for key in missing_names)
    for weight in network.parameters():
        # BLAS rounds differently at the unaligned addresses of a memory-mapped file, and a resume must be bit-equal.
        weight.data = weight.data.clone()
    return network


def has_trained_head(network: PreTrainedModel) -> bool:
    """Return whether `load_network` has read the network's head from a checkpoint.

    Args:
        network: An image classifier.
    """
    return vars(network).get(_HAS_TRAINED_HEAD, False)


def load_weights(
    model_class: Any, source: str | None, config: PreTrainedConfig, state_dict: dict[str, Tensor] | None = None
) -> tuple[PreTrainedModel, set[str]]:
    """Call `from_pretrained` in fp32, without Hub kernels.

    Args:
        model_class: A subclass of `PreTrainedModel`, or an Auto class.
        source: A Hub id or a directory, or None if `state_dict` is given.
        config: The model's config.
        state_dict: Weights under the names that `save_pretrained` writes.

    Returns:
        The model, and the names of its weights that the checkpoint lacks.
    """
    options = compat.NO_HUB_KERNELS | ({} if state_dict is None else {"state_dict": state_dict})
    model, report = model_class.from_pretrained(
        source, config=config, dtype=torch.float32, output_loading_info=True, **options
    )
    return model, set(report["missing_keys"])


def correct_tensorflow_rates(network: PreTrainedModel) -> None:
    """Correct the rates that transformers' MobileNets and EfficientNet copied from TensorFlow, which means 1 - rate.

    With a BatchNorm momentum of 0.99, the saved statistics would be those of the last batch. MobileNetV1's default
    dropout of 0.999 would hide all features from the head.

    Args:
        network: An image classifier, modified in place. Its predictions do not change.
    """
    is_mobilenet = network.config.model_type.startswith("mobilenet_v")
    for module in network.modules():
        if isinstance(module, nn.BatchNorm2d) and (module.momentum or 0) > 0.5:
            module.momentum = 0.1  # PyTorch's default. 1 - momentum would not follow a short task.
        elif is_mobilenet and isinstance(module, nn.Dropout) and module.p > 0.5:
            module.p = 1 - module.p


def validate_complete(name: str, missing_names: Collection[str]) -> None:
    """Reject a checkpoint that lacks weights.

    Args:
        name: The checkpoint's name, for the error message.
        missing_names: The required weights that it lacks.

    Raises:
        InputError: If `missing_names` is not empty.
    """
    if missing_names:
        raise InputError(
            f"{name} has no weights for {min(missing_names)}, which would be random. Use a complete checkpoint."
        )
