# No reference for a ViT: fine-tuning's values, with PyCIL's weight and temperature of the distillation.
extends: finetune.yaml
output_dir: runs/cifar100-lwf
method: lwf
distillation_temperature: 2
method_options: {distillation_weight: 3}
