#!/usr/bin/env bash
# From the clone, after one scripts/test.sh to make .venv (or with RLHF_PYTHON set):
#   sbatch scripts/train.slurm +recipe=gsm8k_ppo parallel.mode=fsdp2
# Ten minutes before its time limit, the job saves and puts itself back in the queue.
#SBATCH --job-name=rlhf
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --cpus-per-task=64
#SBATCH --time=04:00:00
#SBATCH --signal=B:USR1@600
#SBATCH --requeue
#SBATCH --open-mode=append
set -euo pipefail

head_node=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | sed -n 1p)

# A requeued job keeps its id, so it finds its run folder and resumes. A new job has a new id.
if [[ " $* " != *[\ +]run.dir=* ]]; then
  set -- "run.dir=runs/slurm-$SLURM_JOB_ID" "$@"
  echo "To continue this run in another job, add $1 to its arguments."
fi

# SLURM does not requeue a job that exits by itself. Without --batch, scancel signals only the ranks.
time_is_up=false
trap 'time_is_up=true; scancel --signal=TERM "$SLURM_JOB_ID"' USR1

# The seconds that torchrun leaves its ranks for saving. Releases that lack this setting leave 30.
export TORCH_ELASTIC_SHUTDOWN_TIMEOUT=540

# From Slurm 22.05 srun may not inherit the job's --cpus-per-task, and the ranks would share a core.
srun --cpus-per-task "${SLURM_CPUS_PER_TASK:-$SLURM_CPUS_ON_NODE}" \
  "${RLHF_PYTHON:-.venv/bin/python}" -m torch.distributed.run \
  --nnodes "$SLURM_NNODES" --nproc-per-node "$SLURM_GPUS_ON_NODE" \
  --rdzv-backend c10d --rdzv-endpoint "$head_node:29500" --rdzv-id "$SLURM_JOB_ID" \
  -m rlhf.train "$@" &
training=$!

# The signal interrupts the first wait, and the second one then lasts until the ranks have saved.
status=0
wait "$training" || status=$?
if $time_is_up; then
  status=0
  wait "$training" || status=$?
  if ((status != 0)); then
    scontrol requeue "$SLURM_JOB_ID"
  fi
fi
exit "$status"
