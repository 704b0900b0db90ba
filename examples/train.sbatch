#!/usr/bin/env bash
# Post-train on two nodes, and go on in a new job when this one's time runs out or it is pre-empted.
#   sbatch examples/train.sbatch --init SiT-XL/2 --recipe sit --data shards --out runs/sit
#SBATCH --job-name=wtaflow
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=8
#SBATCH --gpus-per-node=8
#SBATCH --cpus-per-task=8
#SBATCH --time=04:00:00
#SBATCH --requeue
#SBATCH --open-mode=append
#SBATCH --signal=B:USR1@300

# USR1 comes five minutes before the time limit. Pass it on to the workers, who save and exit.
trap 'out_of_time=yes; scancel --signal=USR1 "$SLURM_JOB_ID"' USR1
# On pre-emption or scancel the workers get TERM themselves. Leaving now would cut their save short.
trap : TERM

MASTER_ADDR=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)
export MASTER_ADDR MASTER_PORT=29500 WORLD_SIZE=$SLURM_NTASKS
# srun starts each worker itself, because torchrun would kill them 30 seconds after a signal.
srun --kill-on-bad-exit bash -c 'RANK=$SLURM_PROCID LOCAL_RANK=$SLURM_LOCALID exec wtaflow train "$@"' worker "$@" &
workers=$!
while wait "$workers"; status=$?; kill -0 "$workers" 2>/dev/null; do :; done  # A signal interrupts `wait`.

# SLURM does not requeue a pre-empted job that ends within its grace time.
preempted_at=$(squeue --noheader --jobs="$SLURM_JOB_ID" --Format=PreemptTime)
if [[ $status != 0 && (-n ${out_of_time:-} || $preempted_at == [0-9]*) ]]; then
    scontrol requeue "$SLURM_JOB_ID"
fi
exit "$status"
