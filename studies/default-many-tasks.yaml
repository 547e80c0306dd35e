# The default method over 25 tasks of two classes. Give 50 classes of CIFAR-100 as dataset_name.
settings:
  model_name_or_path: timm/vit_tiny_patch16_224.augreg_in21k_ft_in1k
  image_size: 48
  num_tasks: 25
  max_train_samples_per_class: 30
  max_eval_samples_per_class: 30
  disable_tqdm: true
seeds: [10]
grid:
  learner:
    frozen: {method_options: {train_backbone: false}}
    default: {}
baseline: {learner: frozen}
