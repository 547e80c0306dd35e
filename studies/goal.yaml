# Turbo against C-Flat on ViT fine-tuning with iCaRL, with default settings.
settings:
  extends: five-tasks.yaml
seeds: [20, 21, 22, 23, 24]
grid:
  update:
    none: {rule: none}
    turbo, lean: {lean: 2.5, rule_from_task: 1}
    turbo: {rule: turbo}
    cflat: {rule: cflat}
