# No reference: these are ImageNet-R's values.
extends: [../imagenet-r/memo.yaml, ../shared/cub200.yaml]
output_dir: runs/cub200-memo
