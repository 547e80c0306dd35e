#!/bin/bash
# sbatch scripts/train.slurm --config configs/cifar100/icarl.yaml --output_dir /shared/runs/icarl
#SBATCH --job-name=hf-cflat
#SBATCH --nodes=2
#SBATCH --gpus-per-node=4
#SBATCH --ntasks-per-node=1
#SBATCH --cpus-per-task=32
#SBATCH --time=24:00:00
# A preempted job saves on SIGTERM, and resumes when Slurm requeues it.
#SBATCH --requeue
#SBATCH --open-mode=append
# SIGTERM also comes 120 seconds before the time limit. Submit the job again to resume.
#SBATCH --signal=TERM@120
set -euo pipefail

# The seconds from SIGTERM until torchrun kills the ranks. A large checkpoint can take longer than the default of 30.
export TORCH_ELASTIC_SHUTDOWN_TIMEOUT=${TORCH_ELASTIC_SHUTDOWN_TIMEOUT:-110}

first_node=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | sed -n 1p)
launch_flags=(
    --config_file configs/accelerate/machines.yaml
    --num_machines "$SLURM_NNODES"
    --num_processes $((SLURM_NNODES * SLURM_GPUS_ON_NODE))
    --main_process_ip "$first_node"
    --main_process_port $((20000 + SLURM_JOB_ID % 10000))
)
# srun does not inherit --cpus-per-task in some Slurm releases. The single quotes let each node expand its own rank.
srun --kill-on-bad-exit --cpus-per-task="$SLURM_CPUS_PER_TASK" \
    bash -c 'exec accelerate launch --machine_rank "$SLURM_NODEID" "$@"' - "${launch_flags[@]}" scripts/train.py "$@"
