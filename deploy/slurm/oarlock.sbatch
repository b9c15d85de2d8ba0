#!/bin/bash
# sbatch deploy/slurm/oarlock.sbatch JOB.yaml [key=value ...]
#
# The first LEARNER_NODES nodes train, and each GPU of the others has a replica. Submitting it again resumes the run.
#SBATCH --job-name=oarlock
#SBATCH --nodes=2
#SBATCH --gpus-per-node=8
#SBATCH --exclusive
#SBATCH --time=24:00:00
#SBATCH --signal=B:TERM@660
set -euo pipefail

: "${OARLOCK_CREDENTIALS:?Run oarlock credentials FOLDER, and set this to FOLDER}"
learner_nodes=${LEARNER_NODES:-1}
gpus=${SLURM_GPUS_ON_NODE:-1}
mapfile -t nodes < <(scontrol show hostnames "$SLURM_JOB_NODELIST")
if ((${#nodes[@]} <= learner_nodes)); then
    echo "error: ask for more than $learner_nodes node(s), so that some are left for replicas." >&2
    exit 2
fi
export OARLOCK_CLUSTER="${nodes[0]}:${PORT:-7400}"

# keep NODE GPUS ROLE [FLAG ...] runs a service, and starts it again whenever it ends.
keep() {
    local node=$1 visible=$2
    shift 2
    while true; do
        srun --overlap --nodes=1 --ntasks=1 --nodelist="$node" \
            env CUDA_VISIBLE_DEVICES="$visible" oarlock service "$@" --host=0.0.0.0 || true
        sleep 5
    done &
}

all_gpus=$(seq --separator=, 0 $((gpus - 1)))
keep "${nodes[0]}" "" reward
keep "${nodes[0]}" "$all_gpus" learner --id=learner --nodes="$learner_nodes"
for node in "${nodes[@]:1:learner_nodes-1}"; do
    keep "$node" "$all_gpus" learner --leader=learner
done
for node in "${nodes[@]:learner_nodes}"; do
    for ((gpu = 0; gpu < gpus; gpu++)); do
        keep "$node" "$gpu" rollout
    done
done

# It takes this script's place, so it gets Slurm's warning and has a checkpoint taken. Slurm then ends the rest.
exec oarlock service orchestrator "$@" --host=0.0.0.0 --port="${PORT:-7400}"
