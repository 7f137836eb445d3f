apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: checkpoints
spec:
  accessModes: [ReadWriteOnce]
  resources:
    requests: {storage: 100Gi}
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: ckptd-store
spec:
  accessModes: [ReadWriteOnce]
  resources:
    requests: {storage: 100Gi}
