# LAMDA-PILOT's schedule is a quarter of a cosine period, not a half, and it does not shuffle the classes.
extends: [../shared/vit-prompts.yaml, ../shared/cifar100.yaml]
output_dir: runs/cifar100-coda_prompt
method: coda_prompt
min_crop_area: 0.08
test_crop_fraction: 1
learning_rate: 1e-3
lr_scheduler_type: cosine
num_train_epochs: 20
per_device_train_batch_size: 128
dataloader_drop_last: true
