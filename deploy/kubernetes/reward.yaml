apiVersion: apps/v1
kind: Deployment
metadata: {name: oarlock-reward}
spec:
  replicas: 1
  selector:
    matchLabels: {app: oarlock, role: reward}
  template:
    metadata:
      labels: {app: oarlock, role: reward}
    spec:
      enableServiceLinks: false
      automountServiceAccountToken: false
      securityContext: {runAsNonRoot: true, runAsUser: 1000, fsGroup: 1000, fsGroupChangePolicy: OnRootMismatch}
      # For the groups in hand.
      terminationGracePeriodSeconds: 660
      # So that the service is not process 1, and what its engines leave is reaped.
      shareProcessNamespace: true
      containers:
        - name: reward
          image: oarlock-light
          args: [service, reward, --host=$(POD_IP), --id=$(POD_NAME), --metrics-port=7401]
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
            requests: {cpu: "2", memory: 10Gi}  # Two workers, which may grow by 4 GB each.
          volumeMounts:
            - {name: credentials, mountPath: /credentials, readOnly: true}
            - {name: shared, mountPath: /shared}
      volumes:
        - {name: credentials, secret: {secretName: oarlock-credentials, defaultMode: 288}}  # 0440
        - {name: shared, persistentVolumeClaim: {claimName: oarlock-shared}}
