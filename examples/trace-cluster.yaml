# Sixteen nodes of eight H100s in four sub-blocks, all promised to three teams. Written by make_trace.py.
apiVersion: v1
kind: NodeList
items:
  - metadata:
      name: h100-a0-0
      labels: &a0
        cloud.google.com/gce-topology-block: a
        cloud.google.com/gce-topology-subblock: a0
        nvidia.com/gpu.product: NVIDIA-H100-80GB-HBM3
        nvidia.com/gpu.memory: "81559"
    status: &h100
      allocatable: {cpu: "192", memory: 1792Gi, nvidia.com/gpu: "8"}
  - {metadata: {name: h100-a0-1, labels: *a0}, status: *h100}
  - {metadata: {name: h100-a0-2, labels: *a0}, status: *h100}
  - {metadata: {name: h100-a0-3, labels: *a0}, status: *h100}
  - {metadata: {name: h100-a1-0, labels: &a1 {<<: *a0, cloud.google.com/gce-topology-subblock: a1}}, status: *h100}
  - {metadata: {name: h100-a1-1, labels: *a1}, status: *h100}
  - {metadata: {name: h100-a1-2, labels: *a1}, status: *h100}
  - {metadata: {name: h100-a1-3, labels: *a1}, status: *h100}
  - {metadata: {name: h100-a2-0, labels: &a2 {<<: *a0, cloud.google.com/gce-topology-subblock: a2}}, status: *h100}
  - {metadata: {name: h100-a2-1, labels: *a2}, status: *h100}
  - {metadata: {name: h100-a2-2, labels: *a2}, status: *h100}
  - {metadata: {name: h100-a2-3, labels: *a2}, status: *h100}
  - {metadata: {name: h100-a3-0, labels: &a3 {<<: *a0, cloud.google.com/gce-topology-subblock: a3}}, status: *h100}
  - {metadata: {name: h100-a3-1, labels: *a3}, status: *h100}
  - {metadata: {name: h100-a3-2, labels: *a3}, status: *h100}
  - {metadata: {name: h100-a3-3, labels: *a3}, status: *h100}
---
apiVersion: berth.dev/v1alpha1
kind: VirtualCluster
metadata: {name: language}
spec:
  namespaces: [language]
  guarantees:
    - {gpuType: H100, gpus: 32, within: subblock, count: 2}
---
apiVersion: berth.dev/v1alpha1
kind: VirtualCluster
metadata: {name: speech}
spec:
  namespaces: [speech]
  guarantees:
    - {gpuType: H100, gpus: 8, within: node, count: 4}
---
apiVersion: berth.dev/v1alpha1
kind: VirtualCluster
metadata: {name: vision}
spec:
  namespaces: [vision]
  guarantees:
    - {gpuType: H100, gpus: 32, within: subblock}
