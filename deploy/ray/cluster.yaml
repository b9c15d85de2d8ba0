# oarlock up deploy/ray/cluster.yaml, on the head. Eight GPUs: a learner on four, and two replicas on two each.
ray: auto
state_dir: /shared/cluster
credentials: /credentials
port: 7400
metrics_port: 7401
gpus_per_learner: 4
cpus_per_learner: 16
gpus_per_replica: 2
cpus_per_replica: 8
rollout: 2
