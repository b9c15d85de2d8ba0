# oarlock up deploy/ray/cluster-large.yaml, on the head. A learner on two nodes of eight GPUs, and replicas by need.
ray: auto
state_dir: /shared/cluster
credentials: /credentials
port: 7400
metrics_port: 7401
learner_nodes: 2
gpus_per_learner: 8
cpus_per_learner: 32
gpus_per_replica: 4
cpus_per_replica: 16
rollout: 2
min_rollout: 2
max_rollout: 4
