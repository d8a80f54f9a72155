#!/bin/bash
# One job for as many time limits as it takes: sbatch examples/slurm.sh
# It has not been run on a cluster.
#SBATCH --nodes=2 --ntasks-per-node=1 --gpus-per-node=4 --time=4:00:00 --requeue
#SBATCH --signal=B:USR1@900

# torchrun otherwise kills its ranks 30 seconds after SIGTERM, and a large checkpoint takes minutes.
export TORCH_ELASTIC_SHUTDOWN_TIMEOUT=840

head=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)
srun torchrun --nnodes "$SLURM_NNODES" --nproc-per-node 4 --max-restarts 3 \
  --rdzv-backend c10d --rdzv-endpoint "$head:29500" --rdzv-id "$SLURM_JOB_ID" \
  -m luthier train data.jsonl --model Qwen/Qwen3-8B --method full --shard --out runs/big --resume &

# Fifteen minutes before the limit: save, and queue again.
trap 'scancel --signal=TERM "$SLURM_JOB_ID"; wait; scontrol requeue "$SLURM_JOB_ID"' USR1
wait $!
