extends: [../shared/vit-tuning.yaml, ../shared/imagenet-r.yaml]
output_dir: runs/imagenet-r-der
method: der
num_train_epochs: 10
per_device_train_batch_size: 64
memory_per_class: 20
