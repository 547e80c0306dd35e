# iCaRL on CIFAR-100, B0 Inc10, with the settings of LAMDA-PILOT and the C-Flat Turbo paper.
# They train in fp32: pass `--bf16 false` for that.
model_name_or_path: timm/vit_base_patch16_224.augreg_in21k_ft_in1k
dataset_name: uoft-cs/cifar100
label_column_name: fine_label
output_dir: runs/cifar100-icarl
classes_per_task: 10

method: icarl  # With the default memory of 2000 images.
head_init: uniform
rule: turbo
rho: 0.05
flatness_weight: 0.2

min_crop_area: 0.05
test_crop_fraction: 0.875
normalize_images: false

optim: sgd
optim_args: momentum=0.9
learning_rate: 1e-3
lr_scheduler_type: constant
warmup_steps: 0
max_grad_norm: 0
num_train_epochs: 20
per_device_train_batch_size: 128
decay_all_weights: true
weight_decay: 2e-4
first_task:
  weight_decay: 5e-4
