apiVersion: apps/v1
kind: Deployment
metadata: {name: tiffin}
spec:
  selector:
    matchLabels: {app: tiffin}
  template:
    spec:
      tolerations: [{key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}]
      containers:
        - name: tiffin
          image: tiffin:cuda
          env:
            - {name: HF_DEVICE, value: cuda}  # A pod that cannot use its GPU then fails, and does not serve on the CPU.
          resources:
            limits: {memory: 12Gi, nvidia.com/gpu: 1}
