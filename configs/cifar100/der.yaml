extends: [../shared/vit-tuning.yaml, ../shared/cifar100.yaml]
output_dir: runs/cifar100-der
method: der
num_train_epochs: 10
per_device_train_batch_size: 32
