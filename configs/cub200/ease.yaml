extends: [../shared/vit-adapters.yaml, ../shared/cub200.yaml]
output_dir: runs/cub200-ease
method: ease
learning_rate: 0.005
per_device_train_batch_size: 16
weight_decay: 5e-4
method_options: {other_tasks_weight: 0.005, plain_weight: 1}
