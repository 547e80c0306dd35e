# The methods with adapters.
extends: vit.yaml
lr_scheduler_type: cosine
num_train_epochs: 20
