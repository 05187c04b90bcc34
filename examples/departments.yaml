# A department of two teams, and a team outside it that only borrows. docs/guides/teams.md applies it.
apiVersion: berth.dev/v1alpha1
kind: VirtualCluster
metadata: {name: research}
spec:
  borrowing: {weight: 3}
---
apiVersion: berth.dev/v1alpha1
kind: VirtualCluster
metadata: {name: vision}
spec:
  parent: research
  namespaces: [vision]
  guarantees:
    - {gpuType: H100, gpus: 32, within: subblock}
---
apiVersion: berth.dev/v1alpha1
kind: VirtualCluster
metadata: {name: speech}
spec:
  parent: research
  namespaces: [speech]
  guarantees:
    - {gpuType: H100, gpus: 8, within: node, count: 2}
---
apiVersion: berth.dev/v1alpha1
kind: VirtualCluster
metadata: {name: interns}
spec:
  namespaces: [interns]
  borrowing: {limits: {"*": 8}}
  jobs: {maxRuntime: 12h}
