# No reference: these are ImageNet-R's values.
extends: [../imagenet-r/icarl.yaml, ../shared/cub200.yaml]
output_dir: runs/cub200-icarl
