apiVersion: v1
kind: ConfigMap
metadata: {name: oarlock}
data:
  OARLOCK_CLUSTER: orchestrator:7400
  OARLOCK_CREDENTIALS: /credentials
  HF_HOME: /shared/huggingface
  OARLOCK_CACHE: /shared/cache
---
# Data, models and run folders. Its file system must have working locks.
# A 7B checkpoint is about 110 GB, and a run may hold four: the two newest, the best, and the one being written.
apiVersion: v1
kind: PersistentVolumeClaim
metadata: {name: oarlock-shared}
spec:
  accessModes: [ReadWriteMany]
  resources: {requests: {storage: 1Ti}}
