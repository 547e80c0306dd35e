"""The loss of DER++, and the logits that it stores with its exemplars."""

import torch
from torch.nn.functional import cross_entropy, mse_loss

from hf_cflat.formats.edits import ClassEdit
from hf_cflat.methods.editing import edit_classes
from hf_cflat.models import Output
from tests.methods.setups import create_method, finish_task, make_task, preprocess


def learn_two_tasks(checkpoint, color_dataset):
    """Return the method, and the logits of its four exemplars at the end of their own tasks."""
    method = create_method("derpp", checkpoint, logit_weight=0.3, label_weight=0.7)
    method.config.memory_size, logits = 4, []
    for index in (0, 1):
        method.begin_task(make_task(color_dataset, index), torch.Generator().manual_seed(index))
        method.model.head.bias.data += 1  # Recomputed logits of the old exemplars would differ from the stored ones.
        finish_task(method)
        logits.append(method.model(preprocess(method.model, method.get_exemplars())).logits.detach())
    # The second task halves the quota, and a class keeps its first exemplar.
    return method, (logits[0][[0, 2]], logits[1][2:])


def test_the_mean_loss_of_an_epoch_is_the_papers_objective(checkpoints, color_dataset):
    method, stored = learn_two_tasks(checkpoints["vit"], color_dataset)
    method.begin_task(make_task(color_dataset, 2, images_per_class=7), torch.Generator())
    images, memory_labels = method.training_images(), torch.arange(4)
    assert images.labels.tolist() == [4, 5] * 7 + [0, 1, 2, 3] * 4
    task_logits, memory_logits = torch.randn(14, 6), torch.randn(4, 6)
    logits, labels = torch.cat([task_logits, memory_logits.repeat(4, 1)]), torch.from_numpy(images.labels)
    losses = [
        method.loss(Output(None, logits[rows]), method.prepare_batch({"labels": labels[rows], "rows": rows}))
        for rows in torch.randperm(30).chunk(3)
    ]
    logit_loss = (mse_loss(memory_logits[:2, :2], stored[0]) + mse_loss(memory_logits[2:, :4], stored[1])) / 2
    label_loss = cross_entropy(memory_logits, memory_labels)
    expected = cross_entropy(task_logits, labels[:14]) + 0.3 * logit_loss + 0.7 * label_loss
    torch.testing.assert_close(sum(losses) / 3, expected)


def test_an_edit_removes_the_stored_logits_of_a_class_and_of_its_exemplars(checkpoints, color_dataset):
    method, (first, second) = learn_two_tasks(checkpoints["vit"], color_dataset)
    edit_classes(method, ClassEdit(new_names={"0": None}))
    expected = torch.cat([torch.tensor([[first[1, 1], torch.nan, torch.nan]]), second[:, 1:]])
    torch.testing.assert_close(method.exemplar_logits, expected, equal_nan=True)
    assert method.exemplar_labels.tolist() == method.get_exemplars().labels.tolist() == [0, 1, 2]
