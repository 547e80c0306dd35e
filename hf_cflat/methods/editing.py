"""Removing, renaming and merging classes in a method's state and in its model's head, without training."""

from collections.abc import Callable
from itertools import accumulate
from typing import Any

import numpy as np
import torch
from torch.nn.functional import normalize

from hf_cflat.errors import InputError
from hf_cflat.formats.edits import ClassEdit
from hf_cflat.methods.base import Method
from hf_cflat.methods.class_statistics import HeadWeights, LabelGroups, sum_rows
from hf_cflat.methods.damped_lda import DampedLDA
from hf_cflat.methods.derpp import DERPlusPlus
from hf_cflat.methods.ewc import EWC
from hf_cflat.methods.fecam import FeCAM
from hf_cflat.methods.ranpac import RanPAC
from hf_cflat.methods.replay import Replay
from hf_cflat.methods.simplecil import SUMS_NAME, SimpleCIL
from hf_cflat.methods.slca import SLCA
from hf_cflat.models.heads import LinearHead


@torch.no_grad()
def edit_classes(method: Method, edit: ClassEdit) -> None:
    """Apply an edit in place, as one more task that adds no class.

    Args:
        method: The method, after a finished task.
        edit: An edit of classes that the model has.

    Raises:
        InputError: The method's state does not allow the edit. Nothing has changed.
    """
    model, name = method.model, method.config.method
    if name not in _EDITORS:
        raise InputError(f"method={name!r} cannot edit classes. These methods can: {', '.join(sorted(_EDITORS))}.")
    groups_by_name = edit.group_labels(model.class_names)
    groups = list(groups_by_name.values())
    if name not in _MERGING_METHODS and any(labels[1:] for labels in groups):
        raise InputError(f"method={name!r} cannot merge classes. These methods can: {', '.join(_MERGING_METHODS)}.")
    weight, bias = _EDITORS[name](method, groups)

    model.task_sizes = _regroup_task_sizes(model.task_sizes, groups)
    model.class_names = list(groups_by_name)
    model.head = LinearHead(weight.shape[1], len(groups), None).to(model.head.weight.device)
    model.head.load_state_dict({"weight": weight, "bias": bias})


def _get_first_labels(groups: LabelGroups) -> list[int]:
    return [labels[0] for labels in groups]


def _regroup_task_sizes(task_sizes: list[int], groups: LabelGroups) -> list[int]:
    task_indices = np.searchsorted(list(accumulate(task_sizes)), _get_first_labels(groups), side="right")
    return np.bincount(task_indices, minlength=len(task_sizes) + 1).tolist()


def _select_head_rows(method: Method, groups: LabelGroups) -> HeadWeights:
    labels = _get_first_labels(groups)
    return method.model.head.weight[labels], method.model.head.bias[labels]


def _edit_damped_lda(method: DampedLDA, groups: LabelGroups) -> HeadWeights:
    for labels in groups:
        if labels[1:] and not method.statistics.counts[labels[0]]:
            raise InputError(
                f"{method.model.class_names[labels[0]]!r} is a class of the original checkpoint, which has no "
                "statistics to merge. Remove it, or join the labels after prediction."
            )
    method.statistics = method.statistics.to(method.model.head.weight.device).regroup_classes(groups)
    head = _select_head_rows(method, groups)
    if not any(labels[1:] for labels in groups):
        return head
    return method.head_fit.solve_head(head, method.statistics, _regroup_task_sizes(method.model.task_sizes, groups))


def _edit_simplecil(method: SimpleCIL, groups: LabelGroups) -> HeadWeights:
    merged_labels = [label for labels in groups if labels[1:] for label in labels]
    if not method.sums[merged_labels].any(1).all():
        raise InputError(f"A class to merge was saved without {SUMS_NAME}. Train a new model on the merged class.")
    weight, bias = _select_head_rows(method, groups)
    method.sums = sum_rows(method.sums, groups)
    changed_labels = [label for label, labels in enumerate(groups) if labels[1:]]
    weight[changed_labels] = normalize(method.sums[changed_labels]).to(weight)
    return weight, bias


def _edit_ranpac(method: RanPAC, groups: LabelGroups) -> HeadWeights:
    """The ridge solution is linear in the targets. The images of a removed class remain as negatives."""
    method.correlation = sum_rows(method.correlation.T, groups).T
    return sum_rows(method.model.head.weight, groups), sum_rows(method.model.head.bias, groups)


def _edit_replay(method: Replay, groups: LabelGroups) -> HeadWeights:
    labels, memory = _get_first_labels(groups), method.memory
    method.class_means = method.class_means[labels]
    if memory.by_class:
        memory.by_class = [memory.by_class[label] for label in labels]
        memory.task_counts = [memory.task_counts[label] for label in labels]
    return _select_head_rows(method, groups)


def _edit_derpp(method: DERPlusPlus, groups: LabelGroups) -> HeadWeights:
    kept_labels = torch.tensor(_get_first_labels(groups))
    is_kept = torch.isin(method.exemplar_labels, kept_labels)
    method.exemplar_logits = method.exemplar_logits[is_kept][:, kept_labels]
    method.exemplar_labels = torch.searchsorted(kept_labels, method.exemplar_labels[is_kept])
    return _edit_replay(method, groups)


def _edit_ewc(method: EWC, groups: LabelGroups) -> HeadWeights:
    method.fisher |= {name: method.fisher[name][_get_first_labels(groups)] for name in ("head.weight", "head.bias")}
    return _select_head_rows(method, groups)


def _edit_fecam(method: FeCAM, groups: LabelGroups) -> HeadWeights:
    method.model.whitening_matrices = method.model.whitening_matrices[_get_first_labels(groups)]
    return _select_head_rows(method, groups)


def _edit_slca(method: SLCA, groups: LabelGroups) -> HeadWeights:
    statistics, kept_labels = method.statistics, torch.tensor(_get_first_labels(groups))
    task_count = len(method.model.task_sizes)
    for index in range(task_count):
        is_kept = torch.isin(statistics[f"labels.{index}"], kept_labels)
        statistics[f"labels.{index}"] = torch.searchsorted(kept_labels, statistics[f"labels.{index}"][is_kept])
        statistics[f"means.{index}"] = statistics[f"means.{index}"][is_kept]
    statistics |= {name: statistics[name][kept_labels] for name in ("weight", "bias")}
    statistics |= {f"{name}.{task_count}": statistics[f"{name}.0"][:0].clone() for name in ("labels", "means")}
    statistics[f"factor.{task_count}"] = torch.zeros_like(statistics["factor.0"])
    return _select_head_rows(method, groups)


# DER, MEMO, EASE, DualPrompt and CODA-Prompt are absent because each of their tasks, and so an edit, adds modules.
_EDITORS: dict[str, Callable[[Any, LabelGroups], HeadWeights]] = {
    **dict.fromkeys(("damped_lda", "multilayer_lda"), _edit_damped_lda),
    **dict.fromkeys(("simplecil", "aper"), _edit_simplecil),
    "ranpac": _edit_ranpac,
    "slca": _edit_slca,
    "derpp": _edit_derpp,
    "ewc": _edit_ewc,
    "fecam": _edit_fecam,
    **dict.fromkeys(("replay", "icarl", "wa"), _edit_replay),
    **dict.fromkeys(("finetune", "lwf", "l2p"), _select_head_rows),
}
_MERGING_METHODS = ("aper", "damped_lda", "multilayer_lda", "ranpac", "simplecil")
