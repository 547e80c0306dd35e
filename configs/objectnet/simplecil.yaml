extends: [../shared/vit.yaml, ../shared/objectnet.yaml]
output_dir: runs/objectnet-simplecil
method: simplecil
