settings:
  extends: ../../configs/cifar100/ease.yaml
  class_order_seed: 1993
seeds: [1993]
grid: {rule: [none, turbo, cflat]}
published:
  source: A Faster Path to Continual Learning (CVPR 2026), from a secondary summary that was not checked against the paper.
  dataset: {classes: 100, train_images: 50000, test_images: 10000}
  figures:
    - {cell: {rule: none}, avg: 91.91, last: 87.30}
    - {cell: {rule: turbo}, avg: 92.36, last: 87.96}
    - {cell: {rule: cflat}, avg: 92.05, last: 87.91}
