# berth plan examples/tpu-cluster.yaml examples/tpu-jobs.yaml -o json

# Takes one whole v5p slice. On a cluster, its hosts find each other through a headless Service named `train`.
apiVersion: batch/v1
kind: Job
metadata: {name: train}
spec:
  completionMode: Indexed
  parallelism: 2
  completions: 2
  template:
    spec:
      schedulerName: berth
      restartPolicy: Never
      subdomain: train
      nodeSelector:
        cloud.google.com/gke-tpu-accelerator: tpu-v5p-slice
        cloud.google.com/gke-tpu-topology: 2x2x2
      containers:
        - {name: main, image: python:3.12, resources: {limits: {google.com/tpu: 4}}}
---
# Two TPU worker groups, of different generations. Each counts its workers from 0.
apiVersion: ray.io/v1
kind: RayCluster
metadata: {name: rl}
spec:
  headGroupSpec:
    template:
      spec:
        schedulerName: berth
        containers:
          - {name: head, image: rayproject/ray:2.52.0, resources: {requests: {cpu: 4}}}
  workerGroupSpecs:
    - groupName: learners
      replicas: 1
      numOfHosts: 2
      template:
        spec:
          schedulerName: berth
          nodeSelector:
            cloud.google.com/gke-tpu-accelerator: tpu-v5p-slice
            cloud.google.com/gke-tpu-topology: 2x2x2
          containers:
            - {name: worker, image: rayproject/ray:2.52.0, resources: {limits: {google.com/tpu: 4}}}
    - groupName: samplers
      replicas: 1
      template:
        spec:
          schedulerName: berth
          nodeSelector:
            cloud.google.com/gke-tpu-accelerator: tpu-v6e-slice
            cloud.google.com/gke-tpu-topology: 2x2
          containers:
            - {name: worker, image: rayproject/ray:2.52.0, resources: {limits: {google.com/tpu: 4}}}
