# No reference for a ViT: iCaRL's values, with Mammoth's α and β for CIFAR-100. Exemplars fill half of a batch, so
# two batches give 128 images of the task a step.
extends: icarl.yaml
output_dir: runs/cifar100-derpp
method: derpp
gradient_accumulation_steps: 2
method_options: {logit_weight: 0.3, label_weight: 0.5}
