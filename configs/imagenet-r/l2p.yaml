extends: [../shared/vit-prompts.yaml, ../shared/imagenet-r.yaml]
output_dir: runs/imagenet-r-l2p
num_train_epochs: 10
per_device_train_batch_size: 32
