settings:
  extends: ../../configs/objectnet/ease.yaml
  class_order_seed: 1993
seeds: [1993]
grid: {rule: [none, turbo, cflat]}
published:
  source: A Faster Path to Continual Learning (CVPR 2026), from a secondary summary that was not checked against the paper.
  figures:
    - {cell: {rule: none}, avg: 64.38, last: 52.02}
    - {cell: {rule: turbo}, avg: 64.96, last: 52.61}
    - {cell: {rule: cflat}, avg: 64.89, last: 52.47}
