extends: [../shared/vit-tuning.yaml, ../shared/imagenet-r.yaml]
output_dir: runs/imagenet-r-memo
method: memo
num_train_epochs: 10
per_device_train_batch_size: 32
memory_per_class: 20
