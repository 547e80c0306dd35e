# The default method on all of CIFAR-100, in the field's protocol. It needs a GPU.
settings:
  model_name_or_path: timm/vit_base_patch16_224.augreg_in21k_ft_in1k
  dataset_name: uoft-cs/cifar100
  label_column_name: fine_label
  num_tasks: 10
  disable_tqdm: true
seeds: [1993]
grid:
  learner:
    frozen: {method_options: {train_backbone: false}}
    default: {}
baseline: {learner: frozen}
