# The reference states these values for B0 Inc20.
extends: [../shared/vit-adapters.yaml, ../shared/cub200.yaml]
output_dir: runs/cub200-ranpac
method: ranpac
learning_rate: 0.01
per_device_train_batch_size: 48
weight_decay: 5e-4
