# LAMDA-PILOT's training, with the classifier of the FeCAM authors' ViT experiment.
extends: [../shared/vit-adapters.yaml, ../shared/cifar100.yaml]
output_dir: runs/cifar100-fecam
method: fecam
learning_rate: 0.01
per_device_train_batch_size: 48
weight_decay: 5e-4
