extends: ../shared/scratch.yaml
output_dir: runs/cifar100-scratch-memo
method: memo
method_options: {align_weights: true}
