# No reference for a ViT: fine-tuning's values, with PyCIL's penalty. PyCIL squares the mean gradient of 128 images,
# which is about 1/128 of the Fisher information, so its weight of 1000 and its bound of 1e-4 are converted.
extends: finetune.yaml
output_dir: runs/cifar100-ewc
method: ewc
method_options: {penalty_weight: 7.8125, max_fisher: 0.0128, fisher_samples: 5000}
