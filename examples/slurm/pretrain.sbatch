#!/bin/bash
# Pretrains Ling-V3 Tiny on two nodes of eight GPUs: sbatch examples/slurm/pretrain.sbatch DATA TOKENIZER SAVE
# Submitting it again resumes. SAVE must be on a file system that all nodes share.
#SBATCH --job-name=braid
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=8
#SBATCH --gpus-per-node=8
#SBATCH --cpus-per-task=8
#SBATCH --time=04:00:00
#SBATCH --requeue
set -euo pipefail

data=$1 tokenizer=$2 save=$3

# Each task sees all its node's GPUs, and takes the one with its number there.
# The run saves and stops ten minutes before the job's time is up.
srun --mpi=pmix --kill-on-bad-exit "${BRAID:-build/braid}" train "${RUN_FILE:-examples/slurm/ling-16-gpus.yaml}" \
    --data-path "$data" --tokenizer-model "$tokenizer" --save "$save" --exit-duration-in-mins 230
