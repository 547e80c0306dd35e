"""Partition of a split into training images and held-out images."""

import hashlib
import json
from collections.abc import Sequence

import numpy as np

from hf_cflat.data.splits import Split


def hold_out_by_content(
    split: Split,
    fraction: float,
    seed: int,
    purpose: str,
    trained_hashes: np.ndarray,
    unrecorded_class_names: Sequence[str],
    exempt_class_names: Sequence[str] = (),
) -> tuple[Split, Split]:
    """Return the training and the held-out images. All copies of an image are on one side.

    Each image gets a uniform key from its content, `seed` and `purpose`, and is held out if the key is below
    `fraction`. No other image affects that, except in a stratum (a class, or a class in one domain) that would lie
    entirely on one side: its largest key then trains, or its smallest key is held out if it has a second image.

    Args:
        split: The images to partition.
        fraction: The expected fraction of held-out images.
        seed: The seed of the keys.
        purpose: Holdouts with different purposes are independent.
        trained_hashes: The content hashes of images that the model has trained on. None of them is held out.
        unrecorded_class_names: The classes with training images that `trained_hashes` lacks, as after a task was
            moved. Any of their images with a key above `fraction` may have been trained on, so none is held out.
        exempt_class_names: The classes of which any image may have been trained on. None of theirs is held out.
    """
    hashes, image_indices = np.unique(split.compute_hashes(), return_inverse=True)
    keys = _compute_keys(hashes, f"{purpose}:{seed}:")
    is_trained = np.isin(hashes, trained_hashes)
    is_trained[image_indices[split.relabel(exempt_class_names).labels >= 0]] = True
    is_held_out = ~is_trained & (keys < fraction)

    stratum_rows = _group_rows_by_stratum(split)
    strata = [np.unique(image_indices[rows]) for rows in stratum_rows]
    required_for_training = [images[keys[images].argmax()] for images in strata if is_held_out[images].all()]
    is_held_out[required_for_training] = False
    # Holding out an image that two strata share could take the only training image of the other.
    is_eligible = ~is_trained & (np.bincount(np.concatenate(strata)) == 1)
    is_unrecorded = split.relabel(unrecorded_class_names).labels >= 0
    for rows, images in zip(stratum_rows, strata, strict=True):
        if is_unrecorded[rows[0]]:
            continue
        candidates = images[is_eligible[images]]
        if len(images) > 1 and len(candidates) and not is_held_out[images].any():
            is_held_out[candidates[keys[candidates].argmin()]] = True
    return _partition(split, is_held_out[image_indices])


def hold_out_by_index(split: Split, fraction: float, seed: int) -> tuple[Split, Split]:
    """Return the training and the held-out images, chosen by a permutation of each stratum's rows.

    Args:
        split: The images to partition.
        fraction: The fraction of each stratum to hold out. One with two or more images has some on each side.
        seed: The seed of the permutations, together with the names of the class and the domain.
    """
    is_held_out = np.zeros(len(split.images), dtype=bool)
    for rows in _group_rows_by_stratum(split):
        held_out_count = min(max(round(fraction * len(rows)), 1), len(rows) - 1)
        class_name = split.class_names[split.images.labels[rows[0]]]
        domain = None if split.domains is None else split.domain_names[split.domains[rows[0]]]
        digest = hashlib.sha256(json.dumps([int(seed), class_name, domain]).encode()).digest()
        generator = np.random.RandomState(np.frombuffer(digest, dtype="<u4"))
        is_held_out[generator.permutation(rows)[:held_out_count]] = True
    return _partition(split, is_held_out)


def _compute_keys(hashes: np.ndarray, salt: str) -> np.ndarray:
    """Return a uniform number from 0 to 1 for each hash."""
    digests = b"".join(hashlib.sha256(f"{salt}{value}".encode()).digest()[:8] for value in hashes.tolist())
    return np.frombuffer(digests, dtype="<u8") / 2.0**64


def _group_rows_by_stratum(split: Split) -> list[np.ndarray]:
    labels = split.images.labels
    strata = labels if split.domains is None else labels * len(split.domain_names) + split.domains
    order = np.argsort(strata, kind="stable")
    return np.split(order, np.flatnonzero(np.diff(strata[order])) + 1)


def _partition(split: Split, is_held_out: np.ndarray) -> tuple[Split, Split]:
    return split.select(np.flatnonzero(~is_held_out)), split.select(np.flatnonzero(is_held_out))
