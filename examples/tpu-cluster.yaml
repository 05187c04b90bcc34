# Two v5p slices of two hosts each, one single-host v6e slice, and a node with no accelerator.
apiVersion: v1
kind: NodeList
items:
  - metadata:
      name: v5p-a-0
      labels: &a
        cloud.google.com/gke-tpu-accelerator: tpu-v5p-slice
        cloud.google.com/gke-tpu-topology: 2x2x2
        cloud.google.com/gke-nodepool: v5p-a
    spec: &tainted
      taints: [{key: google.com/tpu, value: present, effect: NoSchedule}]
    status: &four-chips
      allocatable: {cpu: "180", memory: 440Gi, google.com/tpu: "4"}
  - {metadata: {name: v5p-a-1, labels: *a}, spec: *tainted, status: *four-chips}

  - metadata:
      name: v5p-b-0
      labels: &b
        <<: *a
        cloud.google.com/gke-nodepool: v5p-b
    spec: *tainted
    status: *four-chips
  - {metadata: {name: v5p-b-1, labels: *b}, spec: *tainted, status: *four-chips}

  - metadata:
      name: v6e-0
      labels:
        cloud.google.com/gke-tpu-accelerator: tpu-v6e-slice
        cloud.google.com/gke-tpu-topology: 2x2
        cloud.google.com/gke-nodepool: v6e
    spec: *tainted
    status: *four-chips

  - metadata: {name: cpu-0}
    status:
      allocatable: {cpu: "32", memory: 128Gi}
