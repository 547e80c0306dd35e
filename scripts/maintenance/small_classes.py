"""Compare the default method's head with scikit-learn's LDA where some classes have few images. Prints JSON lines.

python -m scripts.maintenance.small_classes MODEL CIFAR100 CARS

Both get the same frozen features of classes 50 to 99, the same shrinkage, and equal class priors.
"""

import json

import numpy as np
import torch
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from torch import Tensor
from torch.nn.functional import linear

from hf_cflat.methods.class_statistics import ClassStatistics
from hf_cflat.models import Classifier, PreprocessingConfig, load_classifier
from scripts.maintenance.accuracy import CLASS_ORDER, Source, create_parser

LARGE_CLASS_SIZE = 24
CLASS_SIZES = torch.tensor([LARGE_CLASS_SIZE] * 7 + [1, 2, 4])
TEST_CLASS_SIZE = 20
DRAW_COUNT = 100


@torch.no_grad()
def encode_classes(model: Classifier, source: Source, split: str, count: int) -> Tensor:
    """Return features of shape (classes, `count`, width)."""
    batches = source.select(split, CLASS_ORDER, count).iter(count)
    images = ([image.convert("RGB") for image in batch["image"]] for batch in batches)
    return torch.stack([model.backbone(model.preprocessing(batch)) for batch in images])


def compare_heads(train: Tensor, test: Tensor) -> dict[str, float]:
    """Return each head's accuracy on the small, the large and all classes, averaged over random draws of classes."""
    generator = torch.Generator().manual_seed(0)
    labels = torch.arange(len(CLASS_SIZES)).repeat_interleave(CLASS_SIZES)
    test_labels = torch.arange(len(CLASS_SIZES)).repeat_interleave(TEST_CLASS_SIZE)
    is_correct: dict[str, list[Tensor]] = {"scikit-learn": [], "ours": []}
    for _ in range(DRAW_COUNT):
        classes = torch.randperm(len(train), generator=generator)[: len(CLASS_SIZES)]
        features = torch.cat([train[label, :size] for label, size in zip(classes, CLASS_SIZES, strict=True)])
        queries = test[classes].flatten(0, 1)
        statistics = ClassStatistics.create_empty(train.shape[-1]).add_features(features, labels)
        shrinkage = statistics.estimate_shrinkage()
        is_correct["ours"].append(linear(queries, *statistics.solve_head(shrinkage)).argmax(1) == test_labels)
        reference = LinearDiscriminantAnalysis(solver="lsqr", shrinkage=shrinkage).fit(features, labels)
        logits = torch.from_numpy(reference.decision_function(queries) - np.log(reference.priors_))
        is_correct["scikit-learn"].append(logits.argmax(1) == test_labels)
    is_small = CLASS_SIZES[test_labels] < LARGE_CLASS_SIZE
    return {
        f"{group}, {head}": round(100 * torch.stack(draws)[:, mask].float().mean().item(), 1)
        for group, mask in {"small": is_small, "large": ~is_small, "all": test_labels >= 0}.items()
        for head, draws in is_correct.items()
    }


def main() -> None:
    """Print one line for each dataset."""
    args = create_parser(__doc__, image_size=128).parse_args()
    model = load_classifier(args.model, PreprocessingConfig(image_size=args.image_size)).eval()
    for source in (args.cifar100, args.cars):
        train = encode_classes(model, source, "train", LARGE_CLASS_SIZE)
        test = encode_classes(model, source, "test", TEST_CLASS_SIZE)
        print(json.dumps({"dataset": source.name} | compare_heads(train, test)), flush=True)


if __name__ == "__main__":
    main()
