#!/bin/bash
# A job that survives preemption and its time limit:  sbatch examples/slurm.sh train.py ARGUMENTS...
# For the command:  sbatch examples/slurm.sh -m treadle train classify DATA
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=4
#SBATCH --cpus-per-task=32
#SBATCH --time=04:00:00
#SBATCH --requeue
#SBATCH --open-mode=append
#SBATCH --signal=B:USR1@120

head_node=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)

# torchrun would kill the run 30 seconds after a signal, in the middle of a slow save.
export TORCH_ELASTIC_SHUTDOWN_TIMEOUT=110

srun torchrun --nnodes "$SLURM_NNODES" --nproc-per-node "$SLURM_GPUS_ON_NODE" \
    --rdzv-backend c10d --rdzv-endpoint "$head_node:${MASTER_PORT:-29500}" --rdzv-id "$SLURM_JOB_ID" \
    --signals-to-handle SIGTERM,SIGINT,SIGUSR1 "$@" &
job=$!

# Two minutes before the time limit: save, then queue again. SLURM itself requeues after a preemption.
trap 'kill -USR1 "$job"; wait "$job"; scontrol requeue "$SLURM_JOB_ID"; exit' USR1
# At a preemption every process gets SIGTERM. Stay until the save is done.
trap 'wait "$job"; exit' TERM
wait "$job"
