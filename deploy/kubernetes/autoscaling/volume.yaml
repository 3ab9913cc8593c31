apiVersion: v1
kind: PersistentVolumeClaim
metadata: {name: tiffin-data}
spec:
  # Unless the default class allows this mode, add a storageClassName. Its locks must work, as those of NFS 4 do.
  accessModes: [ReadWriteMany]
  resources:
    requests: {storage: 50Gi}
