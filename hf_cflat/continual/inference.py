"""Running a classifier on many images, which are partitioned among the ranks."""

import math
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from itertools import repeat

import torch
from accelerate.utils import gather_object
from torch import Tensor

from hf_cflat.continual.config import ContinualConfig
from hf_cflat.continual.feature_store import FeatureLocation, FeatureStore
from hf_cflat.continual.view_loader import ViewLoader, get_test_transform
from hf_cflat.data import AugmentationConfig, Augmenter, LabeledImages
from hf_cflat.data.views import Views
from hf_cflat.distributed import propagate_rank_errors
from hf_cflat.methods import Encode
from hf_cflat.models import Classifier, Output
from hf_cflat.trainer.signals import raise_if_stop_requested

_AUTOCAST_DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}


class Inference:
    """One model on one set of images, under the test transform.

    Args:
        model: The classifier, which may change between calls of `run`.
        images: The images.
        args: The source of the device, the precision and the loader's settings.
        store: If given, caches the features of the model's frozen encoders between calls of `run`.
        loader: Loads the images. By default, each call of `run` opens its own.
        augmenter: If given, it is applied after the test transform. An image's draw index is its row index.
    """

    def __init__(
        self,
        model: Classifier,
        images: LabeledImages,
        args: ContinualConfig,
        store: FeatureStore | None = None,
        loader: ViewLoader | None = None,
        augmenter: Augmenter | None = None,
    ) -> None:
        self.model = model
        self.images = images
        self.args = args
        self.store = store
        self.loader = loader
        self.augmenter = augmenter
        batch_size = args.per_device_eval_batch_size
        rows_per_rank = math.ceil(len(images) / args.world_size)
        rows = range(len(images))[args.process_index * rows_per_rank :][:rows_per_rank]
        self._batches = [rows[start : start + batch_size] for start in range(0, len(rows), batch_size)]
        self._max_batch_count = math.ceil(rows_per_rank / batch_size)
        self._cached_locations: list[list[FeatureLocation]] = [[] for _ in self._batches]

    @torch.no_grad()
    def run(self, select_outputs: Callable[[Output], dict[str, Tensor]]) -> dict[str, Tensor]:
        """Run the model in eval mode. Every rank must call this.

        Args:
            select_outputs: Returns the tensors to keep from one batch's output, by name.

        Returns:
            Those tensors for all images in order, on the CPU of every rank.

        Raises:
            InputError: An image cannot be read.
            Interrupted: A rank has received a signal.
        """
        self.model.train().eval()  # LeViT caches values of its weights in eval mode, and only train() clears them.
        device = self.args.device
        dtype = _AUTOCAST_DTYPES.get(self.args.mixed_precision)
        results = []
        with (
            nullcontext(self.loader) if self.loader else ViewLoader.open(self.args) as loader,
            torch.autocast(device.type, dtype, enabled=dtype is not None),  # Once, so that each weight is cast once.
        ):
            pixel_batches = self._iterate_pixel_batches(loader)
            # A rank with fewer batches still joins the collective operations of each iteration.
            for index in range(self._max_batch_count):
                raise_if_stop_requested()
                with propagate_rank_errors():
                    if index < len(self._batches):
                        output = self._classify_batch(next(pixel_batches), self._cached_locations[index])
                        with torch.autocast(device.type, enabled=False):
                            selected = select_outputs(output).items()
                        results.append({name: _start_copy_to_cpu(tensor) for name, tensor in selected})
        if device.type == "cuda":
            torch.cuda.synchronize(device)
        results = gather_object(results)
        return {name: torch.cat([result[name] for result in results]) for name in results[0]}

    def _classify_batch(self, pixel_values: Tensor, cached_locations: list[FeatureLocation]) -> Output:
        """Compute the frozen features that are not cached, and append their locations to `cached_locations`."""
        new_features = []
        if len(cached_locations) < self.model.num_frozen_encoders:
            new_features = self.model.compute_frozen_features(pixel_values, len(cached_locations))
        cached_features = []
        if self.store is not None:
            cached_features = [self.store.get(location).to(self.args.device) for location in cached_locations]
            cached_locations.extend(map(self.store.put, new_features))
        return self.model.classify([*cached_features, *new_features], pixel_values)

    def _iterate_pixel_batches(self, loader: ViewLoader) -> Iterator[Tensor]:
        is_cached = all(len(locations) == self.model.num_frozen_encoders for locations in self._cached_locations)
        if is_cached and not self.model.reads_pixels:
            return repeat(torch.empty(0, device=self.args.device))
        preprocessing = self.model.preprocessing
        transform = get_test_transform(preprocessing)
        batches = loader.iterate_batches(self.images, self._batches, transform)
        if self.augmenter is None:
            return (preprocessing.scale(views.pixels) for views in batches)
        # A test view may be a crop of its image, so the boxes are sampled in the view itself.
        squares = (Views(views.pixels, [(transform.side, transform.side)] * len(views.pixels)) for views in batches)
        return (
            preprocessing.scale(self.augmenter.augment_views(rows, views, loader.copy_to_device))
            for rows, views in zip(self._batches, squares, strict=True)
        )


def _start_copy_to_cpu(tensor: Tensor) -> Tensor:
    """On CUDA the copy is complete only after a synchronization, so the host can load the next batch meanwhile."""
    return tensor.to("cpu", copy=True, non_blocking=tensor.is_cuda)


def make_encoder(model: Classifier, args: ContinualConfig, loader: ViewLoader | None = None) -> Encode:
    """Return a function that computes the features of images.

    Args:
        model: The classifier.
        args: Passed to `Inference`.
        loader: Passed to `Inference`.
    """

    # A view_crop would leave half of the test views unchanged.
    augmentation = "resized_crop" if args.augmentation == "view_crop" else args.augmentation
    config = AugmentationConfig(augmentation, args.min_crop_area, args.horizontal_flip)
    augmenter = Augmenter(config, model.preprocessing.size, args.seed)

    def encode(images: LabeledImages, is_augmented: bool = False) -> Tensor:
        inference = Inference(model, images, args, loader=loader, augmenter=augmenter if is_augmented else None)
        return inference.run(lambda output: {"features": output.features})["features"]

    return encode
