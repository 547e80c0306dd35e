# ViT-B/16-IN1K with the transforms of LAMDA-PILOT, which does not normalize its images.
extends: paper.yaml
model_name_or_path: timm/vit_base_patch16_224.augreg_in21k_ft_in1k
augmentation: resized_crop
min_crop_area: 0.05
test_crop_fraction: 0.875
normalize_images: false
