# Claim templates for the sandbox's NVL72 rack. docs/guides/gb200.md uses them.
# On a real rack, NVIDIA's controller makes the first from your ComputeDomain.
apiVersion: resource.k8s.io/v1
kind: ResourceClaimTemplate
metadata: {name: nvlink}
spec:
  spec:
    devices:
      requests:
        - name: channel
          exactly: {deviceClassName: compute-domain-default-channel.nvidia.com}
---
apiVersion: resource.k8s.io/v1
kind: ResourceClaimTemplate
metadata: {name: rdma}
spec:
  spec:
    devices:
      requests:
        - name: nics
          exactly: {deviceClassName: dra.net, count: 4}
