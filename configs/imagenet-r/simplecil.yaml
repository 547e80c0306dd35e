extends: [../shared/vit.yaml, ../shared/imagenet-r.yaml]
output_dir: runs/imagenet-r-simplecil
method: simplecil
