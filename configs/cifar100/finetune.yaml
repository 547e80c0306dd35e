extends: [../shared/vit-tuning.yaml, ../shared/cifar100.yaml]
output_dir: runs/cifar100-finetune
method: finetune
num_train_epochs: 20
per_device_train_batch_size: 128
