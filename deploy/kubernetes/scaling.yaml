apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: graphreel
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      app.kubernetes.io/name: graphreel
---
# Needs an adapter that serves graphreel_queue_depth through the custom metrics API.
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  name: graphreel
spec:
  scaleTargetRef: {apiVersion: apps/v1, kind: Deployment, name: graphreel}
  minReplicas: 2
  maxReplicas: 16
  metrics:
    - type: Pods
      pods:
        metric: {name: graphreel_queue_depth}
        target: {type: AverageValue, averageValue: "16"}
  behavior:
    scaleDown:
      # A replica that leaves takes its captured graphs along, and has to hand over its state.
      stabilizationWindowSeconds: 600
      policies:
        - {type: Pods, value: 1, periodSeconds: 120}
