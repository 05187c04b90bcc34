# The tutorial's team: a namespace, and 32 H100s in one sub-block that are always its own.
apiVersion: v1
kind: Namespace
metadata: {name: vision}
---
apiVersion: berth.dev/v1alpha1
kind: VirtualCluster
metadata: {name: vision}
spec:
  namespaces: [vision]
  guarantees:
    - {gpuType: H100, gpus: 32, within: subblock}
