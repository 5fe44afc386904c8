# Every replica mounts it, so its storage class must offer ReadWriteMany.
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: graphreel-blobs
spec:
  accessModes: [ReadWriteMany]
  resources:
    requests:
      storage: 100Gi
