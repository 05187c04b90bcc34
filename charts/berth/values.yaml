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
  # For reviews, for the aggregated API, and for probes and metrics. With hostNetwork, all must be free on the node.
  # The control plane must be able to reach the first two. An apiPort of 0 is 10250, or 9443 with hostNetwork or url.
  port: 8443
  apiPort: 0
  httpPort: 9090
  extraArgs: []
  resources:
    requests: {cpu: 100m, memory: 256Mi}
  nodeSelector: {}
  tolerations: []

recorder:
  # Keep every run, for `berth history` and `berth usage`.
  enabled: true
  retention: 400d
  # For SQLite. The claim outlasts the release. If className is empty, it is the cluster's default.
  storage: {size: 10Gi, className: ""}
  # In place of that volume: the name of a Secret whose key `uri` is like postgresql://user:password@host/database.
  databaseSecret: ""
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

monitoring:
  # A Grafana dashboard for its sidecar and, if the cluster has the Prometheus Operator's kinds, a PodMonitor and alert rules.
  enabled: false
  # For all three. kube-prometheus-stack reads only the monitors and rules that have {release: ITS-RELEASE-NAME}.
  labels: {}
