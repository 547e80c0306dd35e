# Each rule against plain training, with the default method at the models' own resolution. It needs a GPU.
# Give dataset_name, and first enter the learning rates and radii that turbo-tuning.yaml chooses.
settings:
  num_tasks: 10
  num_train_epochs: 8
  head_learning_rate: 1e-3
  disable_tqdm: true
seeds: [10, 11, 12, 13, 14]
grid:
  model:
    ViT-Ti: {model_name_or_path: timm/vit_tiny_patch16_224.augreg_in21k_ft_in1k}
    DINOv2-S: {model_name_or_path: facebook/dinov2-small}
  update:
    none: {rule: none}
    none, Turbo's passes: {rule: none, num_train_epochs: 10}
    turbo: {rule: turbo}
    sam: {rule: sam}
    cflat: {rule: cflat}
    lean: {lean: 2.5}
    msam: {rule: msam, rho: 0.3}
