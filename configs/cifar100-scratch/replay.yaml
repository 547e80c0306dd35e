extends: ../shared/scratch.yaml
output_dir: runs/cifar100-scratch-replay
method: replay
