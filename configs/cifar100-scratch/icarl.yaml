extends: ../shared/scratch.yaml
output_dir: runs/cifar100-scratch-icarl
method: icarl
