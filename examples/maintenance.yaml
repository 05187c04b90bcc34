# Empties sub-block b2 for four hours each Thursday.
apiVersion: berth.dev/v1alpha1
kind: MaintenanceWindow
metadata: {name: thursdays}
spec:
  nodeSelector: {cloud.google.com/gce-topology-subblock: b2}
  start: "2027-01-07T06:00:00Z"
  duration: 4h
  every: 7d
