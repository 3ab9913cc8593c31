apiVersion: apps/v1
kind: Deployment
metadata: {name: tiffin}
spec:
  selector:
    matchLabels: {app: tiffin}
  template:
    spec:
      securityContext: {fsGroup: 1034, fsGroupChangePolicy: OnRootMismatch}
      containers:
        - name: tiffin
          env:
            - {name: TIFFIN_DATA_DIR, value: /data/tiffin}
            - name: TIFFIN_API_KEY  # Without a key, files and batches are refused to callers outside the pod.
              valueFrom:
                secretKeyRef: {name: tiffin, key: api-key}
          volumeMounts: [{name: data, mountPath: /data}]
      volumes:
        - name: data
          persistentVolumeClaim: {claimName: tiffin-data}
