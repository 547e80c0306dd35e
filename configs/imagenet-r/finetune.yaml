extends: [../cifar100/finetune.yaml, ../shared/imagenet-r.yaml]
output_dir: runs/imagenet-r-finetune
label_column_name: null
