#!/bin/bash
# Fills a shared cache, one part per task: sbatch warm.slurm RECIPE CACHE
#SBATCH --job-name=graftfs-warm
#SBATCH --array=0-7
#SBATCH --cpus-per-task=4
#SBATCH --mem=2G
exec graftfs warm "$1" --cache "$2" --threads "$SLURM_CPUS_PER_TASK" \
  --part "$((SLURM_ARRAY_TASK_ID - SLURM_ARRAY_TASK_MIN))/$SLURM_ARRAY_TASK_COUNT"
