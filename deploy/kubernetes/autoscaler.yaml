# It needs an adapter that offers Prometheus's oarlock_queue_depth as an external metric.
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata: {name: oarlock-rollout}
spec:
  scaleTargetRef: {apiVersion: apps/v1, kind: Deployment, name: oarlock-rollout}
  minReplicas: 2
  maxReplicas: 8
  metrics:
    - type: External
      external:
        metric: {name: oarlock_queue_depth}
        target: {type: AverageValue, averageValue: "16"}  # Groups for each replica.
  behavior:
    # The queue is empty whenever the learner has its turn, and a replica takes minutes to start.
    scaleDown: {stabilizationWindowSeconds: 1800}
