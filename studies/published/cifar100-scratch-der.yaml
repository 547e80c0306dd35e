settings:
  extends: ../../configs/cifar100-scratch/der.yaml
  class_order_seed: 1993
seeds: [1993]
grid: {rule: [none, turbo, cflat]}
published:
  source: Make Continual Learning Stronger via C-Flat (NeurIPS 2024), Table 1.
  dataset: {classes: 100, train_images: 50000, test_images: 10000}
  figures:
    - {cell: {rule: none}, avg: 71.01}
    - {cell: {rule: cflat}, avg: 72.08}
