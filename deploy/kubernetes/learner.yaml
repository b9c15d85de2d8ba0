apiVersion: apps/v1
kind: Deployment
metadata: {name: oarlock-learner}
spec:
  replicas: 1
  # A spare GPU for the new pod may never come.
  strategy: {rollingUpdate: {maxSurge: 0, maxUnavailable: 1}}
  selector:
    matchLabels: {app: oarlock, role: learner}
  template:
    metadata:
      labels: {app: oarlock, role: learner}
    spec:
      enableServiceLinks: false
      automountServiceAccountToken: false
      securityContext: {runAsNonRoot: true, runAsUser: 1000, fsGroup: 1000, fsGroupChangePolicy: OnRootMismatch}
      # For the step under way, and a checkpoint.
      terminationGracePeriodSeconds: 660
      # So that the service is not process 1, and what its engines leave is reaped.
      shareProcessNamespace: true
      containers:
        - name: learner
          image: oarlock-gpu
          args: [service, learner, --host=$(POD_IP), --id=$(POD_NAME), --metrics-port=7401]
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
            # For a 7B model. `oarlock plan` gives another job's needs. What is in /dev/shm counts as memory too.
            requests: {cpu: "16", memory: 128Gi, ephemeral-storage: 20Gi}
            limits: {nvidia.com/gpu: 4}  # One for each rank.
          volumeMounts:
            - {name: credentials, mountPath: /credentials, readOnly: true}
            - {name: shared, mountPath: /shared}
            - {name: shm, mountPath: /dev/shm}
      volumes:
        - {name: credentials, secret: {secretName: oarlock-credentials, defaultMode: 288}}  # 0440
        - {name: shared, persistentVolumeClaim: {claimName: oarlock-shared}}
        - {name: shm, emptyDir: {medium: Memory, sizeLimit: 16Gi}}
