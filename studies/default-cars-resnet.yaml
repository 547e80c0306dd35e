# The default method with a CNN at its own resolution. Give 50 classes of Stanford Cars as dataset_name.
settings:
  model_name_or_path: timm/resnet18.a1_in1k
  num_tasks: 10
  max_train_samples_per_class: 20
  max_eval_samples_per_class: 20
  disable_tqdm: true
seeds: [10]
grid:
  learner:
    frozen: {method_options: {train_backbone: false}}
    default: {}
baseline: {learner: frozen}
