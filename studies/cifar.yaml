# What the studies on CIFAR-100 share. Each seed draws its own classes.
model_name_or_path: timm/vit_tiny_patch16_224.augreg_in21k_ft_in1k
dataset_name: uoft-cs/cifar100
label_column_name: fine_label
image_size: 64
num_tasks: 3
classes_per_task: 5
max_train_samples_per_class: 30
max_eval_samples_per_class: 40
memory_size: 150
method: icarl
augmentation: resized_crop
horizontal_flip: true
disable_tqdm: true
