#!/bin/bash
# sbatch deploy/slurm/oarlock.sbatch JOB.yaml [key=value ...]
#
# The learner has GPUs on the first nodes, and every other GPU goes to a replica. Submitting it again resumes the run.
#   LEARNER_NODES      1
#   GPUS_PER_LEARNER   On each of those nodes: all of them, or half if there are no other nodes
#   GPUS_PER_REPLICA   2, which is a replica's tensor-parallel size
#SBATCH --job-name=oarlock
#SBATCH --nodes=2
#SBATCH --gpus-per-node=8
#SBATCH --exclusive
#SBATCH --mem=0
#SBATCH --propagate=NONE
#SBATCH --time=24:00:00
#SBATCH --signal=B:TERM@660
set -euo pipefail

refuse() {
    echo "error: $*" >&2
    exit 2
}

: "${OARLOCK_CREDENTIALS:?Run oarlock credentials FOLDER, and set this to FOLDER}"
mapfile -t nodes < <(scontrol show hostnames "$SLURM_JOB_NODELIST")
gpus=${SLURM_GPUS_ON_NODE:-1}
for name in LEARNER_NODES GPUS_PER_LEARNER GPUS_PER_REPLICA; do
    [[ ${!name:-1} =~ ^[1-9][0-9]*$ ]] || refuse "$name is ${!name}. Give a whole number above 0."
done
learner_nodes=${LEARNER_NODES:-1}
per_learner=${GPUS_PER_LEARNER:-$((${#nodes[@]} > learner_nodes ? gpus : (gpus + 1) / 2))}
most_left=$((${#nodes[@]} > learner_nodes ? gpus : gpus - per_learner))
per_replica=${GPUS_PER_REPLICA:-$((most_left > 1 ? 2 : 1))}
((learner_nodes <= ${#nodes[@]})) || refuse "LEARNER_NODES is $learner_nodes, but the job has ${#nodes[@]} node(s)."
((per_learner <= gpus)) || refuse "GPUS_PER_LEARNER is $per_learner, but a node has $gpus GPU(s)."
((per_replica <= most_left)) ||
    refuse "no node has $per_replica GPU(s) left for a replica. Add a node, or lower GPUS_PER_LEARNER or GPUS_PER_REPLICA."
export OARLOCK_CLUSTER="${nodes[0]}:${PORT:-7400}"

# InfiniBand locks its buffers in memory. --propagate=NONE keeps the login node's limit out, and srun passes this one on.
ulimit -l "$(ulimit -H -l)"
[[ $(ulimit -l) == unlimited ]] || echo "warning: locked memory is limited, so InfiniBand may fail." >&2

# keep NODE GPUS ROLE [FLAG ...] runs a service, and starts it again whenever it ends.
keep() {
    local node=$1 visible=$2
    shift 2
    while true; do
        srun --overlap --nodes=1 --ntasks=1 --nodelist="$node" --cpu-bind=none --propagate=MEMLOCK \
            env CUDA_VISIBLE_DEVICES="$visible" oarlock service "$@" --host=0.0.0.0 || true
        sleep 5
    done &
}

# gpus_from FIRST COUNT lists so many GPUs.
gpus_from() {
    seq --separator=, "$1" $(($1 + $2 - 1))
}

keep "${nodes[0]}" "" reward
keep "${nodes[0]}" "$(gpus_from 0 "$per_learner")" learner --id=learner --nodes="$learner_nodes"
for node in "${nodes[@]:1:learner_nodes-1}"; do
    keep "$node" "$(gpus_from 0 "$per_learner")" learner --leader=learner
done
for index in "${!nodes[@]}"; do
    for ((first = index < learner_nodes ? per_learner : 0; first + per_replica <= gpus; first += per_replica)); do
        keep "${nodes[index]}" "$(gpus_from "$first" "$per_replica")" rollout
    done
done

# It takes this script's place, so it gets Slurm's warning and has a checkpoint taken. Slurm then ends the rest.
exec oarlock service orchestrator "$@" --host=0.0.0.0 --port="${PORT:-7400}"
