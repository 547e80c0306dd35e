# The work of goal.yaml, with plain training given every chance: the best settings of plain-tuning.yaml.
settings:
  extends: five-tasks.yaml
  learning_rate: 1.2e-4
  head_learning_rate: 3e-3
  max_grad_norm: 0
seeds: [20, 21, 22, 23, 24]
grid:
  update:
    none: {rule: none}
    turbo, lean: {lean: 2.5, rule_from_task: 1}
    cflat: {rule: cflat}
