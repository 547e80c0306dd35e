extends: ../shared/scratch.yaml
output_dir: runs/cifar100-scratch-wa
method: wa
lr_milestones: [60, 100, 140]
first_task: {num_train_epochs: 200, lr_milestones: [60, 120, 170], weight_decay: 5e-4}
