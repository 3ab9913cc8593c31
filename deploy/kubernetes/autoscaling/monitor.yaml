# This has the Prometheus Operator scrape each pod. /metrics needs the API key.
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata: {name: tiffin}
spec:
  selector:
    matchLabels: {app: tiffin}
  podMetricsEndpoints:
    - port: http
      path: /metrics
      interval: 5s
      authorization:
        credentials: {name: tiffin, key: api-key}
