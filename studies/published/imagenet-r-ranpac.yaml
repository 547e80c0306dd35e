settings:
  extends: ../../configs/imagenet-r/ranpac.yaml
  class_order_seed: 1993
seeds: [1993]
grid: {rule: [none, turbo, cflat]}
published:
  source: A Faster Path to Continual Learning (CVPR 2026), from a secondary summary that was not checked against the paper.
  figures:
    - {cell: {rule: none}, avg: 82.07, last: 76.80}
    - {cell: {rule: turbo}, avg: 83.13, last: 77.83}
    - {cell: {rule: cflat}, avg: 82.66, last: 77.25}
