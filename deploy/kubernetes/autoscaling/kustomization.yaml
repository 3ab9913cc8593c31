# This runs several pods, which share one data folder and one API key, and scales them on their queues.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
resources: [autoscaler.yaml, monitor.yaml, volume.yaml]
patches:
  - path: pods.yaml
