# No reference: these are ImageNet-R's values.
extends: [../imagenet-r/der.yaml, ../shared/objectnet.yaml]
output_dir: runs/objectnet-der
