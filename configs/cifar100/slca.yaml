# LAMDA-PILOT's values. The SLCA paper uses the IN21K checkpoint, normalized images, batch 128 and 5 alignment epochs.
extends: [../shared/vit.yaml, ../shared/cifar100.yaml]
output_dir: runs/cifar100-slca
method: slca
learning_rate: 1e-4
head_learning_rate: 0.01
lr_milestones: [18]
num_train_epochs: 20
per_device_train_batch_size: 64
weight_decay: 5e-4
method_options: {alignment_epochs: 3, freeze_old_heads: true}
