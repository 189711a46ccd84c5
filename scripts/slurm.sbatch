#!/usr/bin/env bash
# sbatch scripts/slurm.sbatch CONFIG [key=value ...], with run.dir on a shared disk.
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=4
#SBATCH --cpus-per-task=32
#SBATCH --time=04:00:00
#SBATCH --requeue
#SBATCH --open-mode=append
#SBATCH --signal=B:USR1@120

# Pre-emption sends SIGTERM to the ranks, which save; Slurm requeues the job by itself.
# Before the time limit only this script gets SIGUSR1, so it passes that on and requeues.
out_of_time=0
trap 'out_of_time=1; scancel --signal=TERM "$SLURM_JOB_ID"' USR1
trap ':' TERM

first=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)
srun torchrun --nnodes "$SLURM_NNODES" --nproc-per-node auto --max-restarts 10 \
    --rdzv-backend c10d --rdzv-endpoint "$first:${PORT:-29400}" --rdzv-id "$SLURM_JOB_ID" \
    -m robusttrain fit "$@" &
step=$!

# A trapped signal ends `wait` early, while the ranks are still saving.
while kill -0 "$step" 2>/dev/null; do wait "$step"; done
wait "$step"
status=$?
if ((out_of_time && status)); then scontrol requeue "$SLURM_JOB_ID"; fi
exit "$status"
