# A Ray cluster for either file here. It uses the volume and the secret of ../kubernetes, and Ray's own token authentication.
apiVersion: v1
kind: ConfigMap
metadata: {name: oarlock-ray-bootstrap}
data:
  # Without this file in its home folder, a Ray head asks cloud metadata addresses where it is.
  ray_bootstrap_config.yaml: "cluster_name: oarlock\n"
---
apiVersion: ray.io/v1
kind: RayCluster
metadata: {name: oarlock}
spec:
  rayVersion: 2.61.0
  enableInTreeAutoscaling: true
  authOptions: {mode: token}
  headGroupSpec:
    rayStartParams: {num-cpus: "0", disable-usage-stats: "true"}
    template:
      spec:
        securityContext: {runAsUser: 1000, fsGroup: 1000, fsGroupChangePolicy: OnRootMismatch}
        containers:
          - name: head
            image: registry.example.com/oarlock-ray-head:0.1.0  # light.Dockerfile, with the `ray` extra.
            env:
              - {name: HF_HOME, value: /shared/huggingface}
              - {name: RAY_USAGE_STATS_REPORT_URL, value: "http://127.0.0.1:1"}
            resources:
              # The orchestrator runs here, with two steps of 65M tokens in hand.
              requests: {cpu: "4", memory: 48Gi}
              limits: {memory: 48Gi}
            volumeMounts:
              - {name: credentials, mountPath: /credentials, readOnly: true}
              - {name: shared, mountPath: /shared}
              - {name: bootstrap, mountPath: /home/oarlock/ray_bootstrap_config.yaml, subPath: ray_bootstrap_config.yaml}
        volumes:
          - {name: credentials, secret: {secretName: oarlock-credentials, defaultMode: 288}}  # 0440
          - {name: shared, persistentVolumeClaim: {claimName: oarlock-shared}}
          - {name: bootstrap, configMap: {name: oarlock-ray-bootstrap}}
  workerGroupSpecs:
    - groupName: gpu
      minReplicas: 0
      maxReplicas: 4
      rayStartParams: {object-store-memory: "1000000000"}  # Oarlock keeps nothing there.
      template:
        spec:
          securityContext: {runAsUser: 1000, fsGroup: 1000, fsGroupChangePolicy: OnRootMismatch}
          containers:
            - name: worker
              image: registry.example.com/oarlock-gpu:0.1.0
              resources:
                # For InfiniBand, add your device plugin's resource, such as `rdma/rdma_shared_device_a: 1`, and see
                # ../kubernetes/infiniband for the limit on locked memory.
                limits: {cpu: "64", memory: 512Gi, ephemeral-storage: 60Gi, nvidia.com/gpu: 8}
              volumeMounts:
                - {name: credentials, mountPath: /credentials, readOnly: true}
                - {name: shared, mountPath: /shared}
                - {name: shm, mountPath: /dev/shm}
          volumes:
            - {name: credentials, secret: {secretName: oarlock-credentials, defaultMode: 288}}
            - {name: shared, persistentVolumeClaim: {claimName: oarlock-shared}}
            - {name: shm, emptyDir: {medium: Memory}}
