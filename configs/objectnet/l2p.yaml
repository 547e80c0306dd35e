# No reference: these are ImageNet-R's values.
extends: [../imagenet-r/l2p.yaml, ../shared/objectnet.yaml]
output_dir: runs/objectnet-l2p
