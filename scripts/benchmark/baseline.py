"""What a user of the upstream Trainer would write for the learner's work: a torchvision dataset and a plain model."""

import io
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from unittest.mock import patch

import torch
from peft.tuners import lora
from PIL import Image
from torch import Tensor, nn
from torch.utils.data import Dataset
from torchvision.transforms import v2
from transformers.modeling_outputs import ImageClassifierOutput

from hf_cflat import ContinualConfig
from hf_cflat.continual.state import load_state
from hf_cflat.data import LabeledImages
from hf_cflat.methods import Method
from hf_cflat.models import Preprocessing
from hf_cflat.models.lora import apply_lora
from hf_cflat.models.lora_layer import LoraLinear
from scripts.benchmark.runs import disable_shared_computation
from scripts.benchmark.workload import load_first_task


class CroppedImages(Dataset):
    """All steps of a run as one epoch, so that its loader never restarts.

    Args:
        images: The image files, which are read into memory.
        preprocessing: The source of the size, the mean and the standard deviation.
        args: The source of the crop area, the batch size and the step count.
    """

    def __init__(self, images: LabeledImages, preprocessing: Preprocessing, args: ContinualConfig) -> None:
        self.files, self.labels = images.encoded(range(len(images))), images.labels.tolist()
        self.length = args.max_steps * args.per_device_train_batch_size
        self.transform = v2.Compose(
            [
                v2.RandomResizedCrop(preprocessing.size, scale=(args.min_crop_area, 1)),
                v2.ToImage(),
                v2.ToDtype(torch.float32, scale=True),
                v2.Normalize(preprocessing.mean, preprocessing.std, inplace=True),
                v2.ToPureTensor(),
            ]
        )

    def __len__(self) -> int:
        return self.length

    def __getitem__(self, index: int) -> dict[str, Tensor | int]:
        row = index % len(self.files)
        image = Image.open(io.BytesIO(self.files[row])).convert("RGB")
        return {"pixel_values": self.transform(image), "labels": self.labels[row]}


class _MethodModel(nn.Module):
    """A method's model and loss, for a method that has no transformers model."""

    def __init__(self, method: Method) -> None:
        super().__init__()
        self.method, self.model = method, method.model

    def forward(self, pixel_values: Tensor, labels: Tensor) -> ImageClassifierOutput:
        output = self.model(pixel_values, self.model.precompute_batch_features(pixel_values))
        return ImageClassifierOutput(loss=self.method.loss(output, {"labels": labels}))


@contextmanager
def load_baseline(args: ContinualConfig) -> Iterator[tuple[nn.Module, CroppedImages]]:
    """Yield a model that trains the same weights as the learner's, without its savings, and the first task's images.

    Args:
        args: The learner's settings.
    """
    task, classifier = load_first_task(args)
    images = CroppedImages(task.train, classifier.preprocessing, args)
    with ExitStack() as stack:
        if args.method != "finetune":
            stack.enter_context(disable_shared_computation())
            method = load_state(args, None).method
            method.begin_task(task, torch.Generator())
            yield _MethodModel(method).to(args.device), images
            return
        if args.lora_rank:
            stack.enter_context(apply_lora(classifier.backbone, args.lora_rank, args.seed))
            stack.enter_context(patch.object(LoraLinear, "forward", lora.Linear.forward))
        head = nn.Linear(classifier.backbone.width, len(task.labels), device=args.device)
        head.load_state_dict(classifier.head.state_dict())
        yield stack.enter_context(classifier.backbone.attach_head(head, task.class_names)), images
