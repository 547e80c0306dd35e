# The default method at five images a class. Give 50 classes of CIFAR-100 as dataset_name.
settings:
  num_tasks: 10
  max_train_samples_per_class: 5
  max_eval_samples_per_class: 20
  disable_tqdm: true
seeds: [10, 11, 12]
grid:
  model:
    ViT-Ti: {model_name_or_path: timm/vit_tiny_patch16_224.augreg_in21k_ft_in1k, image_size: 64}
    ResNet-18: {model_name_or_path: timm/resnet18.a1_in1k, image_size: 64}
    DINOv2-S: {model_name_or_path: facebook/dinov2-small, image_size: 56}
  learner:
    frozen: {method_options: {train_backbone: false}}
    default: {}
    multilayer: {method: multilayer_lda}
baseline: {learner: frozen}
