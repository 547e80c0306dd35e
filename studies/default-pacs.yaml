# The default method on new domains, against iCaRL with every image stored. Give PACS as dataset_name.
settings:
  model_name_or_path: timm/vit_tiny_patch16_224.augreg_in21k_ft_in1k
  image_size: 64
  task_column: domain
  disable_tqdm: true
seeds: [10, 11]
grid:
  learner:
    frozen: {method_options: {train_backbone: false}}
    default: {}
    icarl: {method: icarl}
baseline: {learner: frozen}
joint:
  settings: {num_train_epochs: 10}
  grid: {learning_rate: [1e-4, 3e-4]}
