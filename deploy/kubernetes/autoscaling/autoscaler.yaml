apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata: {name: tiffin}
spec:
  scaleTargetRef: {apiVersion: apps/v1, kind: Deployment, name: tiffin}
  minReplicas: 2
  maxReplicas: 8
  metrics:
    - type: Pods
      pods:
        metric: {name: inf_queue_size}  # ../prometheus-adapter.yaml publishes it.
        target: {type: AverageValue, averageValue: "16"}
  behavior:
    scaleDown:  # An empty queue does not say how many pods are spare, so they leave one at a time.
      policies: [{type: Pods, value: 1, periodSeconds: 300}]
