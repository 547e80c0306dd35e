settings:
  extends: ../../configs/cifar100/ranpac.yaml
  class_order_seed: 1993
seeds: [1993]
grid: {rule: [none, turbo, cflat]}
published:
  source: A Faster Path to Continual Learning (CVPR 2026), from a secondary summary that was not checked against the paper.
  dataset: {classes: 100, train_images: 50000, test_images: 10000}
  figures:
    - {cell: {rule: none}, avg: 94.32, last: 90.72}
    - {cell: {rule: turbo}, avg: 94.45, last: 90.74}
    - {cell: {rule: cflat}, avg: 94.41, last: 90.70}
