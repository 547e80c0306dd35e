# The reference states these values for B0 Inc5.
extends: [../shared/vit-adapters.yaml, ../shared/cifar100.yaml]
output_dir: runs/cifar100-ease
method: ease
learning_rate: 0.025
per_device_train_batch_size: 48
weight_decay: 5e-4
