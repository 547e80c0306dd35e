extends: [../shared/vit.yaml, ../shared/cub200.yaml]
output_dir: runs/cub200-simplecil
method: simplecil
