# Gives the learner and the replicas the node's RDMA devices. Change the resource's name to that of your device plugin.
# The pods do not run as root, so the nodes' container runtime must also run with LimitMEMLOCK=infinity.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
patches:
  - target: {kind: Deployment, name: oarlock-(learner|rollout)}
    patch: |
      - {op: add, path: /spec/template/spec/containers/0/resources/limits/rdma~1rdma_shared_device_a, value: 1}
      - {op: add, path: /spec/template/spec/containers/0/securityContext, value: {capabilities: {add: [IPC_LOCK]}}}
