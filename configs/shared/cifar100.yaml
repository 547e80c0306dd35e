# B0 Inc10.
dataset_name: uoft-cs/cifar100
label_column_name: fine_label
classes_per_task: 10
