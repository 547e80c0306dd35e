# The methods with prompts, by default L2P. Without weight decay, AdamW is Adam.
extends: vit.yaml
method: l2p
optim: adamw_torch_fused
learning_rate: 1.875e-3
weight_decay: 0
