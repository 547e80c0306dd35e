settings:
  extends: ../../configs/objectnet/ranpac.yaml
  class_order_seed: 1993
seeds: [1993]
grid: {rule: [none, turbo, cflat]}
published:
  source: A Faster Path to Continual Learning (CVPR 2026), from a secondary summary that was not checked against the paper.
  figures:
    - {cell: {rule: none}, avg: 71.66, last: 60.17}
    - {cell: {rule: turbo}, avg: 72.16, last: 60.33}
    - {cell: {rule: cflat}, avg: 72.15, last: 60.33}
