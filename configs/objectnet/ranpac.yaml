# No reference: these are ImageNet-R's values.
extends: [../imagenet-r/ranpac.yaml, ../shared/objectnet.yaml]
output_dir: runs/objectnet-ranpac
