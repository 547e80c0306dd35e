"""Loading pretrained checkpoints and saved tasks as classifiers."""

import json
import logging
from collections.abc import Callable, Sequence
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from transformers import AutoConfig, AutoModelForImageClassification, PreTrainedModel
from transformers.utils import CONFIG_NAME, SAFE_WEIGHTS_NAME

from hf_cflat.errors import InputError, wrap_errors
from hf_cflat.models import scratch
from hf_cflat.models.backbone import Backbone
from hf_cflat.models.classifier import Classifier
from hf_cflat.models.config_sanitizer import sanitize_config
from hf_cflat.models.conversions import CONVERTERS
from hf_cflat.models.networks import MODEL_TYPE, find_head_names, has_trained_head, load_network
from hf_cflat.models.preprocessing import Preprocessing, PreprocessingConfig, adjust_processor, load_preprocessing
from hf_cflat.models.transformers_logging import suppress_transformers_logging
from hf_cflat.models.weights import import_weights
from hf_cflat.serialization import read_tensors

ClassifierFactory = Callable[[Backbone, Preprocessing], Classifier]

logger = logging.getLogger("hf_cflat")


def load_classifier(
    source: str,
    settings: PreprocessingConfig,
    build: ClassifierFactory = Classifier,
    seed: int = 0,
    keep_head: bool = False,
) -> Classifier:
    """Return a classifier with a checkpoint's backbone.

    Args:
        source: A Hub id, a directory, or the name of a `scratch:` network.
        settings: Changes to the checkpoint's test transform.
        build: Creates the classifier from the backbone and the transform.
        seed: Initializes a `scratch:` network.
        keep_head: Whether the classifier gets the checkpoint's head and classes, as one task. Otherwise it has none.

    Raises:
        InputError: If the checkpoint cannot be read or trained, or does not accept `settings.image_size`.
    """
    network: PreTrainedModel
    if source.startswith(scratch.PREFIX):
        network, processor = scratch.create_resnet(source, settings.image_size, seed)
        preprocessing = adjust_processor(processor, settings)
    else:
        network, preprocessing = _load_pretrained(source, settings)
    head = _read_head(source, network) if keep_head else None
    backbone = Backbone(network)
    if settings.image_size:
        backbone.set_image_size(settings.image_size)
    fix = "Leave image_size out" if settings.image_size else "Set image_size to the size that the model expects"
    with wrap_errors(
        f"{source} cannot take images of {preprocessing.size} px",
        f"{fix}, or use a ViT, DINOv2 or ResNet.",
        *(ValueError, RuntimeError, AssertionError),
    ):
        backbone.probe(preprocessing.size)
    classifier = build(backbone, preprocessing)
    if head:
        classifier.add_classes(_read_class_names(network), torch.Generator())
        classifier.head.load_state_dict(head)
    return classifier


def _read_head(source: str, network: PreTrainedModel) -> dict[str, torch.Tensor]:
    """Return the state of the head, or of the average of a distilled network's two."""
    if not has_trained_head(network):
        raise InputError(f"{source} has no classification head, so no classes to keep. Use `hf-cflat train`.")
    if network.config.problem_type not in (None, "single_label_classification") or network.config.num_labels == 1:
        raise InputError(f"{source} is not a single-label classifier of two or more classes. Use `hf-cflat train`.")
    heads = [network.get_submodule(name).state_dict() for name in find_head_names(network)]
    return {name: torch.stack([head[name] for head in heads]).mean(0) for name in heads[0]}


def _read_class_names(network: PreTrainedModel) -> list[str]:
    """Classes are matched by name, so a repeated name, such as ImageNet's second "crane", gets its label appended."""
    labels_by_name: dict[str, int] = {}
    for label, (_, stored_name) in enumerate(sorted(dict(network.config.id2label or {}).items())):
        name = str(stored_name)
        while name in labels_by_name:
            name = f"{name} ({label})"
            logger.warning(f"Two classes are named {stored_name!r}, so class {label} becomes {name!r}.")
        labels_by_name[name] = label
    return list(labels_by_name)


def load_saved_classifier(
    directory: str, tasks: Sequence[list[str]], build: ClassifierFactory = Classifier
) -> Classifier:
    """Return the classifier that `Classifier.save` wrote, in evaluation mode.

    Args:
        directory: The task directory.
        tasks: The names of each task's new classes, in training order.
        build: Creates a classifier of the saved class from the backbone and the transform.

    Raises:
        InputError: If a file is missing or corrupt, or the weights do not match the settings.
    """
    weights_path = Path(directory, SAFE_WEIGHTS_NAME)
    fix = "Restore the directory's files, or remove the directory to go back to an earlier save."
    errors = (OSError, ValueError, KeyError, TypeError, AttributeError, RuntimeError, SafetensorError)
    with suppress_transformers_logging(), wrap_errors(f"Cannot load the model in {directory}", fix, *errors):
        entries = json.loads(Path(directory, CONFIG_NAME).read_bytes())
        is_native = entries["model_type"] != MODEL_TYPE
        if is_native:
            network = load_network(None, sanitize_config(entries), load_file(weights_path))
        else:
            network = AutoModelForImageClassification.from_config(sanitize_config(entries["backbone_config"])).eval()
        preprocessing = load_preprocessing(directory, network.config, PreprocessingConfig())
    saved_head = network.get_submodule(find_head_names(network)[0])
    backbone = Backbone(network)
    backbone.probe(preprocessing.size)
    classifier = build(backbone, preprocessing)
    for class_names in tasks:
        classifier.add_classes(class_names, torch.Generator())
    fix = "Omit any method_options that change the model's size, or restore the directory's files."
    with (
        suppress_transformers_logging(),
        wrap_errors(f"The weights in {directory} do not fit its settings", fix, RuntimeError, KeyError),
    ):
        if is_native:
            classifier.head.load_state_dict(saved_head.state_dict())
        else:
            import_weights(classifier, backbone, read_tensors(weights_path))
    # Entering training mode clears the attention biases that LeViT cached during the probe.
    return classifier.train().eval()


def _load_pretrained(source: str, settings: PreprocessingConfig) -> tuple[PreTrainedModel, Preprocessing]:
    fix = "Give the Hub id or the directory of an image model."
    with (
        suppress_transformers_logging(),
        wrap_errors(f"The model {source!r} needs another package", "Install it, or use another model.", ImportError),
        wrap_errors(f"Cannot load the model {source!r}", fix, OSError, ValueError, RuntimeError, SafetensorError),
    ):
        config = AutoConfig.from_pretrained(source, trust_remote_code=False)
        if config.model_type in CONVERTERS:
            return CONVERTERS[config.model_type](source, config, settings)
        network = load_network(source, config)
        return network, load_preprocessing(source, network.config, settings)
