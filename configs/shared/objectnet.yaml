# B0 Inc10. docs/experiments.md says how to lay out the directory.
dataset_name: data/objectnet
classes_per_task: 10
