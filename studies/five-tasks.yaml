# What goal.yaml, tuned.yaml and plain-tuning.yaml share: five tasks of ten classes.
extends: cifar.yaml
num_tasks: 5
classes_per_task: 10
max_eval_samples_per_class: 50
memory_size: 250
