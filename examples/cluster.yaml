# Seven nodes of eight H100s in two sub-blocks, and one node of four PCIe A100s bridged in pairs.
# `kubectl get nodes -o yaml` gives the same for your own cluster.
apiVersion: v1
kind: NodeList
items:
  - metadata:
      name: h100-a1-0
      labels: &a1
        cloud.google.com/gce-topology-block: a
        cloud.google.com/gce-topology-subblock: a1
        nvidia.com/gpu.product: NVIDIA-H100-80GB-HBM3
        nvidia.com/gpu.memory: "81559"
    status: &h100
      allocatable: {cpu: "192", memory: 1792Gi, nvidia.com/gpu: "8"}
  - {metadata: {name: h100-a1-1, labels: *a1}, status: *h100}
  - {metadata: {name: h100-a1-2, labels: *a1}, status: *h100}

  - metadata:
      name: h100-a2-0
      labels: &a2
        <<: *a1
        cloud.google.com/gce-topology-subblock: a2
    status: *h100
  - {metadata: {name: h100-a2-1, labels: *a2}, status: *h100}
  - {metadata: {name: h100-a2-2, labels: *a2}, status: *h100}
  - {metadata: {name: h100-a2-3, labels: *a2}, status: *h100}

  - metadata:
      name: a100-0
      labels:
        nvidia.com/gpu.product: NVIDIA-A100-PCIE-40GB
        nvidia.com/gpu.memory: "40960"
      annotations:
        # The text of `nvidia-smi topo -m`.
        berth.dev/gpu-topology: |
          GPU0 GPU1 GPU2 GPU3
          GPU0 X    PHB  NV12 PHB
          GPU1 PHB  X    PHB  NV12
          GPU2 NV12 PHB  X    PHB
          GPU3 PHB  NV12 PHB  X
    status:
      allocatable: {cpu: "96", memory: 896Gi, nvidia.com/gpu: "4"}
      # Shares and linked pairs need Berth's agent, which sets this.
      conditions: [{type: BerthAgentOffersGPUs, status: "True"}]
