settings:
  extends: ../../configs/imagenet-r/icarl.yaml
  class_order_seed: 1993
seeds: [1993]
grid: {rule: [none, turbo, cflat]}
published:
  source: A Faster Path to Continual Learning (CVPR 2026), from a secondary summary that was not checked against the paper.
  figures:
    - {cell: {rule: none}, avg: 72.13, last: 61.62}
    - {cell: {rule: turbo}, avg: 73.11, last: 62.38}
    - {cell: {rule: cflat}, avg: 72.92, last: 62.35}
