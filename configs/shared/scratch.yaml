# The from-scratch runs of C-Flat, which train their first task with the plain gradient. For the Turbo paper's
# networks, pass `--model_name_or_path scratch:resnet18` or `scratch:resnet34`.
extends: [paper.yaml, cifar100.yaml]
model_name_or_path: scratch:resnet32
augmentation: padded_crop
rule_from_task: 1
learning_rate: 0.1
per_device_train_batch_size: 128
num_train_epochs: 170
lr_milestones: [80, 120, 150]
weight_decay: 2e-4
first_task:
  num_train_epochs: 200
  lr_milestones: [60, 120, 170]
  weight_decay: 5e-4
