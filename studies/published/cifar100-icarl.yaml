settings:
  extends: ../../configs/cifar100/icarl.yaml
  class_order_seed: 1993
seeds: [1993]
grid: {rule: [none, turbo, cflat]}
published:
  source: A Faster Path to Continual Learning (CVPR 2026), from a secondary summary that was not checked against the paper.
  dataset: {classes: 100, train_images: 50000, test_images: 10000}
  figures:
    - {cell: {rule: none}, avg: 77.83, last: 66.64}
    - {cell: {rule: turbo}, avg: 79.82, last: 68.54}
    - {cell: {rule: cflat}, avg: 79.72, last: 67.15}
