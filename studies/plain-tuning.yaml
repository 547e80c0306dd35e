# Chooses the settings of tuned.yaml for plain training, on held-out training images.
settings:
  extends: five-tasks.yaml
  validation_fraction: 0.2
  rule: none
  learning_rate: 1.2e-4
  head_learning_rate: 3e-3
seeds: [1]
grid:
  change:
    rate 1.2e-4: {learning_rate: 1.2e-4}
    rate 6e-5: {learning_rate: 6e-5}
    rate 2.4e-4: {learning_rate: 2.4e-4}
    no clipping: {max_grad_norm: 0}
    no warm-up: {warmup_steps: 0}
