#!/bin/sh
#SBATCH --job-name=pi.dag
#SBATCH --time=1:00:00
#SBATCH --mem=500M
exec dag submit --backend slurm pi.dag
