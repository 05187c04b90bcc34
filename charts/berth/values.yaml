# No image is published. Build one from the repository's Dockerfile, push it, and name it here.
image: ""
imagePullPolicy: IfNotPresent
# Names of Secrets in the release's namespace.
imagePullSecrets: []

# Answer to these as well as to `berth`, such as [volcano].
schedulerNames: []
# Also place the pods behind GKE's topology gate.
gkeGate: false
# Node labels of the network, widest first: block=example.com/pod,example.com/rack. Detected if empty.
levels: ""
# Place pods only on the nodes that match, as in kubectl's -l.
managedNodes: ""
logFormat: json

scheduler:
  # One leads, and the others stand by.
  replicas: 2
  # More flags of `berth scheduler`, such as [--hold-after=5m].
  extraArgs: []
  resources:
    requests: {cpu: 500m, memory: 512Mi}
  nodeSelector: {}
  tolerations: []

webhook:
  replicas: 2
  # In a namespace labelled berth.dev/enabled=true, pods that name no scheduler go to Berth.
  namespaceOptIn: true
  # Give KubeRay's TPU pods their identity under other schedulers too. Turn it off beside another TPU webhook.
  tpu: true
  # Where the API server finds a webhook that runs outside the cluster, in place of the Service.
  url: ""
  # For a control plane that cannot reach pods' addresses, as on EKS with an overlay network. Each replica needs its own node.
  hostNetwork: false
  # For reviews, and for probes and metrics. With hostNetwork, both must be free on the node.
  port: 8443
  httpPort: 9090
  extraArgs: []
  resources:
    requests: {cpu: 100m, memory: 256Mi}
  nodeSelector: {}
  tolerations: []

# Without cert-manager, the webhook makes and renews its own certificate.
certManager:
  enabled: false
  # Such as {kind: ClusterIssuer, name: internal}. It must fill in ca.crt. If empty, the chart makes an authority.
  issuerRef: {}

agent:
  enabled: false
  # The nodes that run it. Required, because on these it takes the place of NVIDIA's device plugin.
  nodeSelector: {}
  # Only guard host memory. That works beside the device plugin, and needs no root and no nodeSelector.
  guardOnly: false
  memoryThreshold: 5%
  # Only if the agent cannot find libnvidia-ml.so.1: NVIDIA's RuntimeClass, or the host's directory that holds it.
  runtimeClassName: ""
  driverLibraries: ""
  kubeletDir: /var/lib/kubelet
  containerdDir: /etc/containerd
  extraArgs: []
  resources:
    requests: {cpu: 50m, memory: 128Mi}
  tolerations:
    - operator: Exists
