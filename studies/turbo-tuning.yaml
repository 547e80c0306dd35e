# Chooses the learning rates and radii of turbo.yaml, on held-out training images. It needs a GPU. Give dataset_name.
settings:
  num_tasks: 10
  num_train_epochs: 8
  head_learning_rate: 1e-3
  validation_fraction: 0.2
  disable_tqdm: true
seeds: [0, 1]
grid:
  model:
    ViT-Ti, 6e-5: {model_name_or_path: timm/vit_tiny_patch16_224.augreg_in21k_ft_in1k, learning_rate: 6e-5}
    ViT-Ti, 1.2e-4: {model_name_or_path: timm/vit_tiny_patch16_224.augreg_in21k_ft_in1k, learning_rate: 1.2e-4}
    DINOv2-S, 8e-6: {model_name_or_path: facebook/dinov2-small, learning_rate: 8e-6}
    DINOv2-S, 1.6e-5: {model_name_or_path: facebook/dinov2-small, learning_rate: 1.6e-5}
  update:
    none: {rule: none}
    turbo, 0.02: {rho: 0.02}
    turbo, 0.05: {rho: 0.05}
    turbo, 0.2: {rho: 0.2}
    msam, 0.3: {rule: msam, rho: 0.3}
    msam, 3: {rule: msam, rho: 3}
