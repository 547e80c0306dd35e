# One machine. Give --num_processes, the number of GPUs.
distributed_type: MULTI_GPU
compute_environment: LOCAL_MACHINE
num_processes: 2
mixed_precision: "no" # The learner chooses bf16 where it is faster.
