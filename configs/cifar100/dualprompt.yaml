extends: [../shared/vit-prompts.yaml, ../shared/cifar100.yaml]
output_dir: runs/cifar100-dualprompt
method: dualprompt
learning_rate: 1e-3
num_train_epochs: 5
per_device_train_batch_size: 24
