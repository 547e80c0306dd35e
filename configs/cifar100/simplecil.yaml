extends: [../shared/vit.yaml, ../shared/cifar100.yaml]
output_dir: runs/cifar100-simplecil
method: simplecil
