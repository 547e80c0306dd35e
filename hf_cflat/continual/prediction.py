"""Predictions for individual images, in fp32, as in an unmodified `pipeline`."""

import os
from collections.abc import Iterable, Iterator
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import torch
from PIL import Image
from torch import Tensor

from hf_cflat.data.image_codec import open_image
from hf_cflat.data.image_conversion import ImageDecodeError, convert_to_rgb, wrap_decode_errors
from hf_cflat.data.images import map_in_threads
from hf_cflat.errors import InputError
from hf_cflat.methods.calibration import UNKNOWN_THRESHOLD, UnknownDetector
from hf_cflat.models import Classifier, Output

ImageInput = Image.Image | str | os.PathLike[str]


@torch.no_grad()
def classify_images(
    model: Classifier,
    images: Iterable[ImageInput],
    batch_size: int,
    detector: UnknownDetector | None = None,
    top_k: int | None = None,
) -> Iterator[dict[str, Any] | InputError]:
    """Classify images lazily, in their order.

    Args:
        model: The classifier. It is set to eval mode.
        images: PIL images, or paths of image files.
        batch_size: The number of images in a forward pass.
        detector: The source of `unknown_score` and `is_unknown`. Without one, both are None.
        top_k: The number of classes to list under the key `top_k`. With None, the key is absent.

    Yields:
        For each image, the result of `ContinualLearner.predict`, or the error that prevented reading it.
    """
    device = next(model.eval().parameters()).device
    # A PIL image is converted at once: it is not thread-safe, and the caller may close it or seek to another frame.
    pending = (_preprocess_image(model, image) if isinstance(image, Image.Image) else image for image in images)

    def preprocess_next_batch() -> list[Tensor | InputError]:
        return map_in_threads(partial(_preprocess_image, model), list(islice(pending, batch_size)))

    next_results = preprocess_next_batch()
    while results := next_results:
        pixel_values = [result for result in results if isinstance(result, Tensor)]
        output = model(torch.cat(pixel_values).to(device)) if pixel_values else None
        predictions = _format_predictions(output, model.class_names, detector, top_k) if output else iter(())
        try:
            next_results = preprocess_next_batch()  # A GPU computes `output` meanwhile, since `predictions` is lazy.
        finally:  # An error from `images` must not discard this batch.
            for result in results:
                yield result if isinstance(result, InputError) else next(predictions)


def _format_predictions(
    output: Output, class_names: list[str], detector: UnknownDetector | None, top_k: int | None
) -> Iterator[dict[str, Any]]:
    # A stable sort resolves a tie as argmax does.
    top = output.logits.softmax(1).sort(dim=1, descending=True, stable=True)
    scores, labels = (tensor[:, : top_k or 1].tolist() for tensor in top)
    unknown_scores = detector.compute_scores(output.features).tolist() if detector else [None] * len(scores)
    for image_scores, image_labels, unknown_score in zip(scores, labels, unknown_scores, strict=True):
        classes = [
            {"label": class_names[label], "score": score}
            for label, score in zip(image_labels, image_scores, strict=True)
        ]
        is_unknown = None if unknown_score is None else unknown_score > UNKNOWN_THRESHOLD
        prediction = {**classes[0], "is_unknown": is_unknown, "unknown_score": unknown_score}
        yield prediction | {"top_k": classes} if top_k else prediction


def _preprocess_image(model: Classifier, image: ImageInput | Tensor | InputError) -> Tensor | InputError:
    """Process one image at a time, so that a batch is never in memory at full resolution."""
    if isinstance(image, Tensor | InputError):  # Already processed.
        return image
    try:
        with wrap_decode_errors():
            rgb = convert_to_rgb(image) if isinstance(image, Image.Image) else open_image(Path(image).read_bytes())
    except ImageDecodeError as error:
        name = image if isinstance(image, str | os.PathLike) else getattr(image, "filename", None)
        cause = str(error).rstrip(".")
        return InputError(f"Cannot read {name or type(image).__name__}: {cause}. Give an image file or a PIL image.")
    return model.preprocessing([rgb])
