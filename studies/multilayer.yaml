# What the inner layers add to a frozen backbone at its own resolution. Give 50 classes of Stanford Cars as dataset_name.
# Without training, the division into tasks does not change Last, so there is one task.
settings:
  num_tasks: 1
  max_train_samples_per_class: 20
  max_eval_samples_per_class: 20
  method_options: {train_backbone: false}
  disable_tqdm: true
seeds: [10]
grid:
  model:
    ResNet-18: {model_name_or_path: timm/resnet18.a1_in1k}
    Swin-T: {model_name_or_path: timm/swin_tiny_patch4_window7_224.ms_in1k}
    DINOv2-S: {model_name_or_path: facebook/dinov2-small}
    ViT-B: {model_name_or_path: timm/vit_base_patch16_224.augreg_in21k_ft_in1k}
  method: [damped_lda, multilayer_lda]
baseline: {method: damped_lda}
