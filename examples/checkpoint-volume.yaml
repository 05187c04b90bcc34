# A volume that every node can mount, for the sandbox, which has no storage class and mounts nothing.
# On a real cluster, make only the claim, with your ReadWriteMany class.
apiVersion: v1
kind: PersistentVolume
metadata: {name: checkpoints}
spec:
  accessModes: [ReadWriteMany]
  capacity: {storage: 100Gi}
  nfs: {server: nfs.example.com, path: /checkpoints}
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata: {name: checkpoints}
spec:
  accessModes: [ReadWriteMany]
  resources: {requests: {storage: 100Gi}}
