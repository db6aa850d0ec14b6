#!/bin/bash
# One learner and a Ray cluster of actors over the job's nodes. Submit with: sbatch examples/fleet.sbatch
#SBATCH --job-name=oribi-fleet
#SBATCH --nodes=4
#SBATCH --ntasks-per-node=1
#SBATCH --cpus-per-task=32
#SBATCH --time=04:00:00
#SBATCH --signal=B:USR1@120
#SBATCH --requeue
#SBATCH --open-mode=append

# Ray does not start without a token. This makes ~/.ray/auth_token if there is none, and all nodes must see that file.
ray get-auth-token --generate >/dev/null || exit

# This script runs on the first node, which holds Ray's head and the learner. With no CPUs to offer, it gets no actors.
head="$(hostname):6379"
others=$((SLURM_JOB_NUM_NODES - 1))
actors=$((others * SLURM_CPUS_PER_TASK))
ray start --head --port 6379 --num-cpus 0 --include-dashboard false --disable-usage-stats || exit
srun --nodes "$others" --ntasks "$others" --exclude "$SLURMD_NODENAME" --cpus-per-task "$SLURM_CPUS_PER_TASK" \
    --no-kill --kill-on-bad-exit=0 ray start --address "$head" --num-cpus "$SLURM_CPUS_PER_TASK" --block &

# Training begins with the first actor, and the others join as their nodes do.
oribi train impala --env Breakout-v5 --steps 50_000_000 --out "runs/breakout-$SLURM_JOB_ID" \
    --remote-actors "$actors" --num-envs $((4 * actors)) --pacing free --ray-address "$head" &
learner=$!

# Two minutes before the limit, only this script gets SIGUSR1. The learner then saves, and exits with 75.
trap 'kill -USR1 "$learner"; signalled=1' USR1
wait "$learner"
status=$?
if [ -n "${signalled-}" ]; then
    wait "$learner"
    status=$?
fi

if [ "$status" -eq 75 ]; then
    scontrol requeue "$SLURM_JOB_ID"
fi
exit "$status"
