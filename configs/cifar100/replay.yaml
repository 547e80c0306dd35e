# No reference: these are iCaRL's values.
extends: icarl.yaml
output_dir: runs/cifar100-replay
method: replay
