# No reference: these are ImageNet-R's values.
extends: [../imagenet-r/l2p.yaml, ../shared/cub200.yaml]
output_dir: runs/cub200-l2p
