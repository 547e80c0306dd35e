extends: [../shared/vit-adapters.yaml, ../shared/imagenet-r.yaml]
output_dir: runs/imagenet-r-ease
method: ease
learning_rate: 0.05
per_device_train_batch_size: 16
weight_decay: 5e-3
