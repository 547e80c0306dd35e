# The default method at the model's own resolution. Give 50 classes of Stanford Cars as dataset_name.
settings:
  model_name_or_path: timm/vit_tiny_patch16_224.augreg_in21k_ft_in1k
  num_tasks: 10
  disable_tqdm: true
seeds: [10, 11, 12]
grid:
  learner:
    frozen: {method_options: {train_backbone: false}}
    default: {}
    multilayer: {method: multilayer_lda}
    frozen-multilayer: {method: multilayer_lda, method_options: {train_backbone: false}}
baseline: {learner: frozen}
joint:
  settings: {num_train_epochs: 15}
  grid: {learning_rate: [1e-4, 2e-4, 4e-4]}
