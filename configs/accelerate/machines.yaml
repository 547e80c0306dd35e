# DDP on several machines. On each, give --num_machines, --num_processes (in all), --machine_rank and --main_process_ip.
distributed_type: MULTI_GPU
compute_environment: LOCAL_MACHINE
num_machines: 2
num_processes: 2
main_process_port: 29500
rdzv_backend: static
same_network: true
mixed_precision: "no" # The learner chooses bf16 where it is faster.
