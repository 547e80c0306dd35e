extends: [../shared/vit-adapters.yaml, ../shared/objectnet.yaml]
output_dir: runs/objectnet-ease
method: ease
optim: adamw_torch_fused
coupled_weight_decay: true
learning_rate: 0.03
per_device_train_batch_size: 48
weight_decay: 5e-3
