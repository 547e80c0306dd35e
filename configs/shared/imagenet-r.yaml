# B0 Inc20. docs/experiments.md says how to lay out the directory.
dataset_name: data/imagenet-r
classes_per_task: 20
