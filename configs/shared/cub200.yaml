# B0 Inc10. docs/experiments.md says how to lay out the directory.
dataset_name: data/cub200
classes_per_task: 10
