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

# Pre-emption sends SIGTERM to the ranks, which save and exit.
# Before the time limit only this script gets SIGUSR1, so it passes that on.
out_of_time=0
trap 'out_of_time=1; scancel --signal=TERM "$SLURM_JOB_ID"' USR1
trap ':' TERM

first=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)
# From Slurm 22.05 to early 23.11, srun does not inherit --cpus-per-task.
srun ${SLURM_CPUS_PER_TASK:+--cpus-per-task="$SLURM_CPUS_PER_TASK"} \
    torchrun --nnodes "$SLURM_NNODES" --nproc-per-node auto --max-restarts 10 \
    --rdzv-backend c10d --rdzv-endpoint "$first:${PORT:-29400}" --rdzv-id "$SLURM_JOB_ID" \
    -m robusttrain fit "$@" &
step=$!

# A trapped signal ends `wait` early, while the ranks are still saving.
while kill -0 "$step" 2>/dev/null; do wait "$step"; done
wait "$step"
status=$?

# Slurm requeues a pre-empted job only if it is still running when GraceTime ends.
is_preempted() { scontrol show job "$SLURM_JOB_ID" | grep -Eq '\bPreemptTime=[0-9]'; }
if ((status)) && { ((out_of_time)) || is_preempted; }; then scontrol requeue "$SLURM_JOB_ID"; fi
exit "$status"
