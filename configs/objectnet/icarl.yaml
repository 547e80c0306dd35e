# No reference: these are ImageNet-R's values.
extends: [../imagenet-r/icarl.yaml, ../shared/objectnet.yaml]
output_dir: runs/objectnet-icarl
