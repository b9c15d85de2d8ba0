# oarlock up deploy/ray/cluster.yaml, on the head. A learner on two nodes of eight GPUs, and replicas by need.
ray: auto
state_dir: /shared/cluster
credentials: /credentials
port: 7400
metrics_port: 7401
learner_nodes: 2
gpus_per_learner: 8
rollout: 4
max_rollout: 16
