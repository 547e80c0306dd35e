# No reference: these are ImageNet-R's values.
extends: [../imagenet-r/memo.yaml, ../shared/objectnet.yaml]
output_dir: runs/objectnet-memo
