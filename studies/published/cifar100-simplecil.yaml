settings:
  extends: ../../configs/cifar100/simplecil.yaml
  class_order_seed: 1993
seeds: [1993]
grid: {rule: [none]}
published:
  source: The SEMA paper (self-expansion of pre-trained models), Table 1.
  dataset: {classes: 100, train_images: 50000, test_images: 10000}
  figures:
    - {cell: {rule: none}, avg: 82.31, last: 76.21}
