extends: [../shared/vit-tuning.yaml, ../shared/imagenet-r.yaml]
output_dir: runs/imagenet-r-icarl
method: icarl
num_train_epochs: 20
per_device_train_batch_size: 32
memory_per_class: 20
