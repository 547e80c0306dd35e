settings:
  extends: ../../configs/objectnet/icarl.yaml
  class_order_seed: 1993
seeds: [1993]
grid: {rule: [none, turbo, cflat]}
published:
  source: A Faster Path to Continual Learning (CVPR 2026), from a secondary summary that was not checked against the paper.
  figures:
    - {cell: {rule: none}, avg: 48.06, last: 28.20}
    - {cell: {rule: turbo}, avg: 50.49, last: 29.30}
    - {cell: {rule: cflat}, avg: 49.59, last: 29.03}
