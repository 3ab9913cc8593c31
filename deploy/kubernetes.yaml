# This is one pod, which runs both services. Set `image` to the name that you pushed the image under.
# Several pods must share a data folder. kustomization.yaml adds that, and can add a GPU.
apiVersion: apps/v1
kind: Deployment
metadata: {name: tiffin}
spec:
  selector:
    matchLabels: {app: tiffin}
  template:
    metadata:
      labels: {app: tiffin}
    spec:
      terminationGracePeriodSeconds: 75  # This covers the preStop sleep and GRACEFUL_TIMEOUT, with some to spare.
      securityContext: {runAsNonRoot: true, runAsUser: 1034}
      containers:
        - name: tiffin
          image: tiffin:cpu
          ports: [{name: http, containerPort: 3000}]
          env:
            - {name: HF_MODEL_ID, value: sentence-transformers/all-MiniLM-L6-v2}
            - {name: GRACEFUL_TIMEOUT, value: "60"}
          resources:
            limits: {cpu: 4, memory: 4Gi}
          # /livez is 200 while the model loads, so the startup probe need not allow for a long load.
          startupProbe:
            httpGet: {path: /livez, port: http}
            periodSeconds: 2
            failureThreshold: 60
          livenessProbe:
            httpGet: {path: /livez, port: http}
            timeoutSeconds: 5
          readinessProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 2
          lifecycle:
            preStop:  # Requests still arrive for a moment after the pod leaves the Service.
              exec: {command: [sleep, "5"]}
---
apiVersion: v1
kind: Service
metadata: {name: tiffin}
spec:
  selector: {app: tiffin}
  ports: [{port: 80, targetPort: http}]
