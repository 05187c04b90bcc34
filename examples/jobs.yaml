# 32 GPUs. An Indexed Job is a gang, and gets the tightest placement there is without asking.
apiVersion: batch/v1
kind: Job
metadata:
  name: train
spec:
  completionMode: Indexed
  completions: 4
  parallelism: 4
  template:
    spec:
      schedulerName: berth
      restartPolicy: Never
      containers:
        - name: main
          image: busybox
          command: [sleep, "3600"]
          resources:
            limits: {nvidia.com/gpu: 8}
---
# Two A100s that have an NVLink between them.
apiVersion: batch/v1
kind: Job
metadata:
  name: pair
  annotations:
    berth.dev/gpu-type: A100
    berth.dev/gpu-link: NVLINK
spec:
  template:
    spec:
      schedulerName: berth
      restartPolicy: Never
      containers:
        - name: main
          image: busybox
          command: [sleep, "3600"]
          resources:
            limits: {nvidia.com/gpu: 2}
---
# Two independent pods, each with 16 GiB of an A100. One card holds both.
apiVersion: batch/v1
kind: Job
metadata:
  name: share
  annotations:
    berth.dev/gpu-type: A100
    berth.dev/gpu-memory: 16Gi
spec:
  completions: 2
  parallelism: 2
  template:
    spec:
      schedulerName: berth
      restartPolicy: Never
      containers:
        - name: main
          image: busybox
          command: [sleep, "3600"]
---
# No sub-block has five nodes, so this gang waits, and holds nothing meanwhile.
apiVersion: batch/v1
kind: Job
metadata:
  name: too-wide
  annotations:
    berth.dev/require-topology: subblock
spec:
  completionMode: Indexed
  completions: 5
  parallelism: 5
  template:
    spec:
      schedulerName: berth
      restartPolicy: Never
      containers:
        - name: main
          image: busybox
          command: [sleep, "3600"]
          resources:
            limits: {nvidia.com/gpu: 8}
