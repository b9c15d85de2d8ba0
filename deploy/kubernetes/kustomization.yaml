apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [shared.yaml, orchestrator.yaml, learner.yaml, rollout.yaml, reward.yaml, autoscaler.yaml]
# For NCCL between nodes over InfiniBand or RoCE:
# components: [infiniband]
# Where you have pushed the images of deploy/docker.
images:
  - {name: oarlock-gpu, newName: registry.example.com/oarlock-gpu, newTag: 0.1.0}
  - {name: oarlock-light, newName: registry.example.com/oarlock-light, newTag: 0.1.0}
