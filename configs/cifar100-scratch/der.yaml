extends: ../shared/scratch.yaml
output_dir: runs/cifar100-scratch-der
method: der
method_options: {align_weights: true}
