"""One interface over the image classifiers of transformers and timm."""

from hf_cflat.models.backbone import Backbone
from hf_cflat.models.classifier import Classifier, Output
from hf_cflat.models.loading import load_classifier, load_saved_classifier
from hf_cflat.models.preprocessing import Preprocessing, PreprocessingConfig

__all__ = [
    "Backbone",
    "Classifier",
    "Output",
    "Preprocessing",
    "PreprocessingConfig",
    "load_classifier",
    "load_saved_classifier",
]
