extends: [../shared/vit-tuning.yaml, ../shared/cifar100.yaml]
output_dir: runs/cifar100-memo
method: memo
num_train_epochs: 20
per_device_train_batch_size: 32
first_task: {num_train_epochs: 10, weight_decay: 5e-4}
