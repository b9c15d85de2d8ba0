apiVersion: v1
kind: Service
metadata: {name: orchestrator}
spec:
  selector: {app: oarlock, role: orchestrator}
  # It goes on taking calls while it has its jobs take their checkpoints.
  publishNotReadyAddresses: true
  ports:
    - {name: grpc, port: 7400}
    - {name: https, port: 7401}
---
apiVersion: apps/v1
kind: StatefulSet
metadata: {name: oarlock-orchestrator}
spec:
  replicas: 1
  serviceName: orchestrator
  selector:
    matchLabels: {app: oarlock, role: orchestrator}
  volumeClaimTemplates:
    - metadata: {name: state}
      spec:
        accessModes: [ReadWriteOnce]
        resources: {requests: {storage: 5Gi}}
  template:
    metadata:
      labels: {app: oarlock, role: orchestrator}
    spec:
      enableServiceLinks: false
      automountServiceAccountToken: false
      securityContext: {runAsNonRoot: true, runAsUser: 1000, fsGroup: 1000, fsGroupChangePolicy: OnRootMismatch}
      # For the step under way, and a checkpoint.
      terminationGracePeriodSeconds: 660
      # So that the service is not process 1, and what its engines leave is reaped.
      shareProcessNamespace: true
      containers:
        - name: orchestrator
          image: oarlock-light
          args: [service, orchestrator, --host=$(POD_IP), --port=7400, --metrics-port=7401, --state-dir=/state]
          workingDir: /shared
          envFrom:
            - configMapRef: {name: oarlock}
            - secretRef: {name: oarlock-tokens, optional: true}
          env:
            - {name: POD_IP, valueFrom: {fieldRef: {fieldPath: status.podIP}}}
            - {name: POD_NAME, valueFrom: {fieldRef: {fieldPath: metadata.name}}}
          startupProbe: {httpGet: {path: /healthz, port: 7401, scheme: HTTPS}, periodSeconds: 2, failureThreshold: 60}
          livenessProbe: {httpGet: {path: /healthz, port: 7401, scheme: HTTPS}, timeoutSeconds: 15, failureThreshold: 12}
          readinessProbe: {httpGet: {path: /readyz, port: 7401, scheme: HTTPS}, timeoutSeconds: 5}
          resources:
            # Two steps of 65M tokens in hand take about 2 GiB. The rest is for longer ones, and the page cache.
            requests: {cpu: "2", memory: 8Gi}
          volumeMounts:
            - {name: credentials, mountPath: /credentials, readOnly: true}
            - {name: shared, mountPath: /shared}
            - {name: state, mountPath: /state}
      volumes:
        - {name: credentials, secret: {secretName: oarlock-credentials, defaultMode: 288}}  # 0440
        - {name: shared, persistentVolumeClaim: {claimName: oarlock-shared}}
