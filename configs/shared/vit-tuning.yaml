# The methods that fine-tune the ViT itself. Their default memory is 2000 images.
extends: vit.yaml
learning_rate: 1e-3
weight_decay: 2e-4
first_task:
  weight_decay: 5e-4
