#!/bin/bash
# One run on two hosts of eight GPUs, which outlasts pre-emption and the time limit. From the repository's folder:
#
#     sbatch docs/train.sbatch --model MODEL --data DATA --steps 10000 --mesh data=2,seq=8
#
# Without --mesh, the tasks split each step's rows, as with --mesh data=16.
#
#SBATCH --job-name=funczoo
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=8
#SBATCH --gpus-per-node=8
#SBATCH --cpus-per-task=8
#SBATCH --mem=0
#SBATCH --time=4:00:00
#SBATCH --requeue
#SBATCH --open-mode=append
# Five minutes before the limit, the tasks get SIGUSR1. That must be enough for two steps and a save.
#SBATCH --signal=USR1@300

# Pre-emption and scancel send SIGTERM. This shell must live until the tasks have saved.
trap : TERM

# Some versions of srun do not inherit --cpus-per-task.
export SRUN_CPUS_PER_TASK=$SLURM_CPUS_PER_TASK

# A requeued job keeps its id, and so resumes its folder. --wait ends the other tasks a minute after the first has ended.
srun --label --wait=60 python train.py --out "runs/job-$SLURM_JOB_ID" "$@"
status=$?

# SLURM requeues a job that was pre-empted or lost a host, but not one whose time is up.
if [ "$status" -eq $((128 + $(kill -l USR1))) ]; then
    scontrol requeue "$SLURM_JOB_ID"
fi
exit "$status"
