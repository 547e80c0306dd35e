settings:
  extends: ../../configs/imagenet-r/ease.yaml
  class_order_seed: 1993
seeds: [1993]
grid: {rule: [none, turbo, cflat]}
published:
  source: A Faster Path to Continual Learning (CVPR 2026), from a secondary summary that was not checked against the paper.
  figures:
    - {cell: {rule: none}, avg: 80.49, last: 75.05}
    - {cell: {rule: turbo}, avg: 81.18, last: 75.76}
    - {cell: {rule: cflat}, avg: 80.97, last: 75.64}
