"""A deterministic simulation of a GRPO job under faults, in one process and on a virtual clock.

Real: the orchestrator's `Job` and all under it (step loop, recovery, checkpoints, ledger, batch log, group store, RL
batch source, pools, weight syncs, verification, reward swaps), its registry, and the services' leases and fencing.
Simulated: processes, the network, the supervisor, the dataset, and what a learner, a replica and a reward compute.

`schedule` draws a job and its faults from a seed, `run` runs it on a `cluster`, and `checks` judges the `history`.
To replay a seed: python -m benchmarks.simulation --seed N
"""
