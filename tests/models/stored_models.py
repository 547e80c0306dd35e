"""Models with method-specific parts, saved by other releases of transformers and of this package.

To add an archive, run `python -m tests.models.stored_models NAME` with that release. Never regenerate one.
"""

import shutil
import sys
import tempfile
from pathlib import Path

import torch
from safetensors.torch import save_file

from hf_cflat.methods.der import ExpandingClassifier
from hf_cflat.methods.memo import BranchingClassifier
from hf_cflat.models import PreprocessingConfig, load_classifier
from tests.models.architectures import save_checkpoint

ARCHIVE_DIRECTORY = Path(__file__).with_name("stored")
TASKS = [["a", "b"], ["c"]]
MODELS = {
    # name: (classifier class, checkpoint, config changes)
    "der-dinov2-giant": (ExpandingClassifier, "dinov2/giant", {"hidden_size": 8}),
    "der-beit": (ExpandingClassifier, "beit", {"hidden_size": 8, "use_shared_relative_position_bias": True}),
    "der-segformer": (ExpandingClassifier, "segformer", {"hidden_sizes": [4, 4]}),
    "der-swin": (ExpandingClassifier, "swin", {"embed_dim": 4}),
    "memo-dinov2": (BranchingClassifier, "dinov2", {"hidden_size": 8, "num_hidden_layers": 2}),
    "memo-resnet": (BranchingClassifier, "resnet", {"embedding_size": 4}),
    "memo-timm": (BranchingClassifier, "timm_wrapper", {}),
}


def get_factory(name):
    return lambda backbone, preprocessing: MODELS[name][0](backbone, preprocessing, None)


def make_pixel_values():
    return torch.linspace(0, 1000, 2 * 3 * 32 * 32, dtype=torch.float64).sin().float().view(2, 3, 32, 32)


def make_model(name, checkpoint_directory):
    """Return the named model after two tasks. Its encoders differ, as after training."""
    _, checkpoint_name, config_changes = MODELS[name]
    save_checkpoint(checkpoint_name, checkpoint_directory, **config_changes)
    model = load_classifier(str(checkpoint_directory), PreprocessingConfig(), get_factory(name))
    for class_names in TASKS:
        model.add_classes(class_names, torch.Generator(), random_head=True)
    for weight in model.parameters():
        weight.data += 0.1 * torch.randn_like(weight)
    return model.train().eval()


def write_archive(archive_name):
    with tempfile.TemporaryDirectory() as checkpoints, tempfile.TemporaryDirectory() as output_directory:
        logits = {}
        for name in MODELS:
            model = make_model(name, Path(checkpoints, name))
            Path(output_directory, name).mkdir()
            model.save(Path(output_directory, name))
            logits[name] = model(make_pixel_values()).logits.detach()
        save_file(logits, Path(output_directory, "logits.safetensors"))
        shutil.make_archive(str(ARCHIVE_DIRECTORY / archive_name), "xztar", output_directory)


if __name__ == "__main__":
    write_archive(sys.argv[1])
