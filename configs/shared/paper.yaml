# What all published runs have in common. They train in fp32: pass `--bf16 false` for that.
rule: turbo
rho: 0.05
flatness_weight: 0.2
reuse_scale: 0.8
max_passes: 4
plain_steps: 0
reuse_interval: 5
reuse_growth: 10
ema_decay: 0.9
horizontal_flip: true
head_init: uniform
optim: sgd
lr_scheduler_type: constant
schedule_by_epoch: true
warmup_steps: 0
max_grad_norm: 0
decay_all_weights: true
