# The default method, with Turbo and without, and iCaRL with every image stored.
# Give 50 classes of CIFAR-100 as dataset_name.
settings:
  model_name_or_path: timm/vit_tiny_patch16_224.augreg_in21k_ft_in1k
  image_size: 48
  num_tasks: 10
  max_train_samples_per_class: 30
  max_eval_samples_per_class: 30
  disable_tqdm: true
seeds: [10, 11, 12]
grid:
  learner:
    frozen: {method_options: {train_backbone: false}}
    default: {}
    multilayer: {method: multilayer_lda}
    plain: {rule: none}
    icarl: {method: icarl}
baseline: {learner: frozen}
joint:
  settings: {num_train_epochs: 15}
  grid: {learning_rate: [7.5e-5, 1.5e-4, 3e-4, 6e-4]}
