#!/bin/bash
# Slurm starts one task for each GPU, and each becomes that GPU's worker.
#   sbatch exec.sbatch python train.py
#SBATCH --nodes=2
#SBATCH --gpus-per-node=4
#SBATCH --ntasks-per-node=4
#SBATCH --exclusive

srun --cpu-bind=none moorage exec -- "$@"
