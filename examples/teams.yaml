# Two teams on the nodes of cluster.yaml, and a job for each.
apiVersion: berth.dev/v1alpha1
kind: VirtualCluster
metadata: {name: language}
spec:
  namespaces: [language]
  guarantees:
    - {gpuType: H100, gpus: 32, within: subblock}
---
apiVersion: berth.dev/v1alpha1
kind: VirtualCluster
metadata: {name: vision}
spec:
  namespaces: [vision]
  guarantees:
    - {gpuType: H100, gpus: 8, within: node}
    - {gpuType: A100, gpus: 2, within: NVLINK}
  skus:
    - {name: small, gpus: 1, cpu: 4, memory: 40Gi}
    - {name: wide, gpus: 1, cpu: 8, memory: 40Gi, memoryLimit: 120Gi}
    - {name: notebook, gpuMemory: 10Gi, cpu: 2, memory: 8Gi, memoryLimit: host}
  borrowing: {limits: {H100: 16}}
---
apiVersion: batch/v1
kind: Job
metadata: {name: sweep, namespace: vision}
spec:
  parallelism: 12
  completions: 12
  template:
    metadata:
      annotations: {berth.dev/sku: wide, berth.dev/gpu-type: H100}
    spec:
      schedulerName: berth
      restartPolicy: Never
      containers: [{name: main, image: busybox, command: [sleep, "600"]}]
---
apiVersion: batch/v1
kind: Job
metadata: {name: pretrain, namespace: language}
spec:
  completionMode: Indexed
  parallelism: 4
  completions: 4
  template:
    spec:
      schedulerName: berth
      restartPolicy: Never
      containers:
        - name: main
          image: busybox
          command: [sleep, "600"]
          resources: {limits: {nvidia.com/gpu: 8}}
