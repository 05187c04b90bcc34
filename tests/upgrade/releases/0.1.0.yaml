apiVersion: v1
kind: Node
metadata:
  annotations: {node.alpha.kubernetes.io/ttl: '0'}
  labels: {cloud.google.com/gke-nodepool: slice, cloud.google.com/gke-tpu-accelerator: tpu-v4-podslice, cloud.google.com/gke-tpu-topology: 2x2x2,
    kubernetes.io/hostname: slice-0}
  name: slice-0
  uid: 60150cc8-479e-486f-95ff-9919880c5f8e
spec:
  taints:
  - {effect: NoSchedule, key: google.com/tpu, value: present}
status:
  allocatable: {cpu: '64', ephemeral-storage: 1Ti, google.com/tpu: '4', memory: 512Gi, pods: '110'}
  capacity: {cpu: '64', ephemeral-storage: 1Ti, google.com/tpu: '4', memory: 512Gi, pods: '110'}
---
apiVersion: v1
kind: Node
metadata:
  annotations: {node.alpha.kubernetes.io/ttl: '0'}
  labels: {cloud.google.com/gke-nodepool: slice, cloud.google.com/gke-tpu-accelerator: tpu-v4-podslice, cloud.google.com/gke-tpu-topology: 2x2x2,
    kubernetes.io/hostname: slice-1}
  name: slice-1
  uid: 1d5a414b-351b-4110-a5f5-db29170fddd3
spec:
  taints:
  - {effect: NoSchedule, key: google.com/tpu, value: present}
status:
  allocatable: {cpu: '64', ephemeral-storage: 1Ti, google.com/tpu: '4', memory: 512Gi, pods: '110'}
  capacity: {cpu: '64', ephemeral-storage: 1Ti, google.com/tpu: '4', memory: 512Gi, pods: '110'}
---
apiVersion: v1
kind: Node
metadata:
  annotations: {node.alpha.kubernetes.io/ttl: '0'}
  labels: {cloud.google.com/gce-topology-block: u, cloud.google.com/gce-topology-subblock: '0', kubernetes.io/hostname: u0-0,
    nvidia.com/gpu.memory: '46068', nvidia.com/gpu.product: NVIDIA-L40S}
  name: u0-0
  uid: 53b85ab2-4df1-4e7c-9f4e-da210d5035a7
status:
  allocatable: {cpu: '64', memory: 512Gi, nvidia.com/gpu: '4', pods: '110'}
  capacity: {cpu: '64', memory: 512Gi, nvidia.com/gpu: '4', pods: '110'}
---
apiVersion: v1
kind: Node
metadata:
  annotations: {node.alpha.kubernetes.io/ttl: '0'}
  labels: {cloud.google.com/gce-topology-block: u, cloud.google.com/gce-topology-subblock: '0', kubernetes.io/hostname: u0-1,
    nvidia.com/gpu.memory: '46068', nvidia.com/gpu.product: NVIDIA-L40S}
  name: u0-1
  uid: c347ca4e-0a55-4d6d-b11d-a67c093e132b
status:
  allocatable: {cpu: '64', memory: 512Gi, nvidia.com/gpu: '4', pods: '110'}
  capacity: {cpu: '64', memory: 512Gi, nvidia.com/gpu: '4', pods: '110'}
---
apiVersion: v1
kind: Node
metadata:
  annotations: {node.alpha.kubernetes.io/ttl: '0'}
  labels: {cloud.google.com/gce-topology-block: u, cloud.google.com/gce-topology-subblock: '0', kubernetes.io/hostname: u0-2,
    nvidia.com/gpu.memory: '46068', nvidia.com/gpu.product: NVIDIA-L40S}
  name: u0-2
  uid: f572ef0a-e710-4a6d-bb45-04d4be4dee2c
status:
  allocatable: {cpu: '64', memory: 512Gi, nvidia.com/gpu: '4', pods: '110'}
  capacity: {cpu: '64', memory: 512Gi, nvidia.com/gpu: '4', pods: '110'}
---
apiVersion: v1
kind: Node
metadata:
  annotations: {node.alpha.kubernetes.io/ttl: '0'}
  labels: {cloud.google.com/gce-topology-block: u, cloud.google.com/gce-topology-subblock: '1', kubernetes.io/hostname: u1-0,
    nvidia.com/gpu.memory: '46068', nvidia.com/gpu.product: NVIDIA-L40S}
  name: u1-0
  uid: 6961e7d0-61e8-4305-bfae-e24b56ef4e8d
status:
  allocatable: {cpu: '64', memory: 512Gi, nvidia.com/gpu: '4', pods: '110'}
  capacity: {cpu: '64', memory: 512Gi, nvidia.com/gpu: '4', pods: '110'}
---
apiVersion: v1
kind: Node
metadata:
  annotations: {node.alpha.kubernetes.io/ttl: '0'}
  labels: {cloud.google.com/gce-topology-block: u, cloud.google.com/gce-topology-subblock: '1', kubernetes.io/hostname: u1-1,
    nvidia.com/gpu.memory: '46068', nvidia.com/gpu.product: NVIDIA-L40S}
  name: u1-1
  uid: ab760a91-b136-4691-8199-6d32793ff5d8
status:
  allocatable: {cpu: '64', memory: 512Gi, nvidia.com/gpu: '4', pods: '110'}
  capacity: {cpu: '64', memory: 512Gi, nvidia.com/gpu: '4', pods: '110'}
---
apiVersion: v1
kind: Node
metadata:
  annotations: {node.alpha.kubernetes.io/ttl: '0'}
  labels: {cloud.google.com/gce-topology-block: u, cloud.google.com/gce-topology-subblock: '1', kubernetes.io/hostname: u1-2,
    nvidia.com/gpu.memory: '46068', nvidia.com/gpu.product: NVIDIA-L40S}
  name: u1-2
  uid: 5305a0be-b268-4d91-b463-325406be53af
status:
  allocatable: {cpu: '64', memory: 512Gi, nvidia.com/gpu: '4', pods: '110'}
  capacity: {cpu: '64', memory: 512Gi, nvidia.com/gpu: '4', pods: '110'}
---
apiVersion: v1
kind: Node
metadata:
  annotations: {node.alpha.kubernetes.io/ttl: '0'}
  labels: {kubernetes.io/hostname: with-agent, kubernetes.io/os: linux, nvidia.com/gpu.memory: '81920', nvidia.com/gpu.product: NVIDIA-H100-80GB-HBM3,
    pool: agents, topology.kubernetes.io/zone: sandbox}
  name: with-agent
  uid: 8bb488e4-4353-421b-a5be-c08eeec845bd
status:
  allocatable: {cpu: '96', ephemeral-storage: 1Ti, memory: 896Gi, pods: '110'}
  capacity: {cpu: '96', ephemeral-storage: 1Ti, memory: 896Gi, pods: '110'}
  conditions:
  - {lastHeartbeatTime: null, lastTransitionTime: null, reason: Simulated, status: 'True', type: Ready}
---
apiVersion: resource.k8s.io/v1
kind: ResourceSlice
metadata:
  annotations: {berth.dev/gpu-topology: "\tGPU0\tGPU1\tGPU2\tGPU3\nGPU0\t X \tNV4\tNV4\tNV4\nGPU1\tNV4\t X \tNV4\tNV4\nGPU2\t\
      NV4\tNV4\t X \tNV4\nGPU3\tNV4\tNV4\tNV4\t X \n"}
  name: with-agent-gpus
  uid: a5f2bd61-3530-4e88-9a93-fca3846c7432
spec:
  devices:
  - attributes:
      index: {int: 0}
      model: {string: NVIDIA-H100-80GB-HBM3}
      uuid: {string: GPU-1b671048-f040-53c5-85af-e177c607ae22}
    capacity:
      memory: {value: 80Gi}
    name: gpu-1b671048-f040-53c5-85af-e177c607ae22
  - attributes:
      index: {int: 1}
      model: {string: NVIDIA-H100-80GB-HBM3}
      uuid: {string: GPU-ff21f285-45b8-5707-b8cc-4727a5ba5da7}
    capacity:
      memory: {value: 80Gi}
    name: gpu-ff21f285-45b8-5707-b8cc-4727a5ba5da7
  - attributes:
      index: {int: 2}
      model: {string: NVIDIA-H100-80GB-HBM3}
      uuid: {string: GPU-98f49095-9822-5422-8b3c-6935f01538f8}
    capacity:
      memory: {value: 80Gi}
    name: gpu-98f49095-9822-5422-8b3c-6935f01538f8
  - attributes:
      index: {int: 3}
      model: {string: NVIDIA-H100-80GB-HBM3}
      uuid: {string: GPU-f4a0f0cc-36e0-5e56-8cf0-f3409ab718a9}
    capacity:
      memory: {value: 80Gi}
    name: gpu-f4a0f0cc-36e0-5e56-8cf0-f3409ab718a9
  driver: gpu.berth.dev
  nodeName: with-agent
  pool: {name: with-agent, resourceSliceCount: 1}
---
apiVersion: berth.dev/v1alpha1
kind: VirtualCluster
metadata: {name: speech, uid: 9c561b90-34f9-45ce-bf21-2937206305d0}
spec:
  guarantees:
  - {gpuType: L40S, gpus: 4}
  - gpus: 2
    nodeSelector: {pool: agents}
  - {tpuType: v4-16}
  namespaces: [ns-speech]
status:
  borrowed: 8
  cells:
  - gangs: [gang/ns-speech/pair, jobset/ns-speech/tune/62f0baee-fbec-40f0-a7b5-e6696345df3a, raycluster/ns-speech/test-cluster/8e2c9e53-cf39-4814-9e5f-ee4239ff2d1d]
    guarantee: 4 L40S
    idle: 0
    seats:
    - gpus: [0, 1, 2, 3]
      node: u0-0
      size: 4
      whole: false
  - gangs: [pod/53ba9563-ae4b-4c16-830e-9e86ccfc486a, pod/8e13a92f-987e-425c-a7cb-f07c5b5c7c04]
    guarantee: 2 GPUs on pool=agents
    idle: 0
    seats:
    - gpus: [0, 1]
      node: with-agent
      size: 2
      whole: false
  - gangs: [raycluster/ns-speech/test-cluster/8e2c9e53-cf39-4814-9e5f-ee4239ff2d1d]
    guarantee: v4-16
    idle: 0
    seats:
    - gpus: [0, 1, 2, 3]
      node: slice-0
      size: 4
      whole: false
    - gpus: [0, 1, 2, 3]
      node: slice-1
      size: 4
      whole: false
  guaranteed: 14
  message: ''
  problems: []
  unseated: 0
  used: 13.25
---
apiVersion: berth.dev/v1alpha1
kind: VirtualCluster
metadata: {name: vision, uid: 10499824-7410-49d1-9bb8-23f22bdd0a3c}
spec:
  guarantees:
  - {gpuType: L40S, gpus: 8, within: subblock}
  - {count: 2, gpuType: L40S, gpus: 4, within: node}
  namespaces: [ns-vision]
status:
  borrowed: 1
  cells:
  - gangs: [job/ns-vision/train/c7d1e384-527c-4383-b705-3860cbedbc32]
    guarantee: 8 L40S within subblock
    idle: 0
    seats:
    - gpus: [0, 1, 2, 3]
      node: u0-1
      size: 4
      whole: false
    - gpus: [0, 1, 2, 3]
      node: u0-2
      size: 4
      whole: false
  - gangs: [leaderworkerset/ns-vision/serve-0/89df203d-5e8e-4302-ae68-b133bbf6b03b, pytorchjob/ns-vision/torch/744fbe73-bb6c-4a66-bbd7-eee2f51040e7]
    guarantee: 4 L40S within node
    idle: 0
    seats:
    - gpus: [0, 1, 2, 3]
      node: u1-0
      size: 4
      whole: false
  - gangs: []
    guarantee: 4 L40S within node
    idle: 1
    seats: []
  guaranteed: 16
  message: ''
  problems: []
  unseated: 0
  used: 12
---
apiVersion: v1
kind: Service
metadata:
  labels: {ray.io/headless-worker-svc: test-cluster}
  name: peers
  namespace: ns-speech
  uid: dd48febe-d13b-4a91-8821-293e409fcc73
spec: {clusterIP: None, type: ClusterIP}
---
apiVersion: v1
kind: Service
metadata:
  labels: {ray.io/headless-worker-svc: starting}
  name: starting-peers
  namespace: ns-speech
  uid: a529e56e-c2c0-4231-8938-daa3b95fdfbf
spec: {clusterIP: None, type: ClusterIP}
---
apiVersion: batch/v1
kind: Job
metadata:
  labels: {batch.kubernetes.io/controller-uid: c7d1e384-527c-4383-b705-3860cbedbc32, batch.kubernetes.io/job-name: train}
  name: train
  namespace: ns-vision
  uid: c7d1e384-527c-4383-b705-3860cbedbc32
spec:
  backoffLimit: 6
  completionMode: Indexed
  completions: 2
  parallelism: 2
  suspend: false
  template:
    metadata:
      annotations: {berth.dev/require-topology: subblock}
      labels: {batch.kubernetes.io/controller-uid: c7d1e384-527c-4383-b705-3860cbedbc32, batch.kubernetes.io/job-name: train}
    spec:
      containers:
      - image: example
        name: main
        resources:
          limits: {nvidia.com/gpu: '4'}
      restartPolicy: Never
      schedulerName: berth
---
apiVersion: batch/v1
kind: Job
metadata:
  labels: {batch.kubernetes.io/controller-uid: 87f23197-8810-4844-be70-6b128ab0c111, batch.kubernetes.io/job-name: borrower}
  name: borrower
  namespace: ns-speech
  uid: 87f23197-8810-4844-be70-6b128ab0c111
spec:
  backoffLimit: 6
  completionMode: Indexed
  completions: 1
  parallelism: 1
  suspend: false
  template:
    metadata:
      labels: {batch.kubernetes.io/controller-uid: 87f23197-8810-4844-be70-6b128ab0c111, batch.kubernetes.io/job-name: borrower}
    spec:
      containers:
      - image: example
        name: main
        resources:
          limits: {nvidia.com/gpu: '4'}
      restartPolicy: Never
      schedulerName: berth
---
apiVersion: jobset.x-k8s.io/v1alpha2
kind: JobSet
metadata: {name: tune, namespace: ns-speech, uid: 62f0baee-fbec-40f0-a7b5-e6696345df3a}
spec:
  replicatedJobs:
  - name: w
    replicas: 1
    template:
      spec:
        completions: 2
        parallelism: 2
        template:
          spec:
            containers:
            - image: example
              name: main
              resources:
                limits: {nvidia.com/gpu: '1'}
            restartPolicy: Never
            schedulerName: berth
---
apiVersion: leaderworkerset.x-k8s.io/v1
kind: LeaderWorkerSet
metadata: {name: serve, namespace: ns-vision, uid: 89df203d-5e8e-4302-ae68-b133bbf6b03b}
spec:
  leaderWorkerTemplate:
    leaderTemplate:
      spec:
        containers:
        - image: example
          name: main
          resources:
            limits: {nvidia.com/gpu: '1'}
            requests: {cpu: '2'}
        restartPolicy: Never
        schedulerName: berth
    size: 2
    workerTemplate:
      spec:
        containers:
        - image: example
          name: main
          resources:
            limits: {nvidia.com/gpu: '1'}
        restartPolicy: Never
        schedulerName: berth
  replicas: 1
---
apiVersion: kubeflow.org/v1
kind: PyTorchJob
metadata: {name: torch, namespace: ns-vision, uid: 744fbe73-bb6c-4a66-bbd7-eee2f51040e7}
spec:
  pytorchReplicaSpecs:
    Master:
      template:
        spec:
          containers:
          - image: example
            name: main
            resources:
              limits: {nvidia.com/gpu: '1'}
              requests: {cpu: '2'}
          restartPolicy: Never
          schedulerName: berth
    Worker:
      replicas: 1
      template:
        spec:
          containers:
          - image: example
            name: main
            resources:
              limits: {nvidia.com/gpu: '1'}
          restartPolicy: Never
          schedulerName: berth
---
apiVersion: ray.io/v1
kind: RayCluster
metadata: {name: starting, namespace: ns-speech, uid: 7e20f649-d340-4da8-a319-98325c91994c}
spec:
  headGroupSpec:
    template:
      spec:
        containers:
        - image: example
          name: main
          resources:
            requests: {cpu: '1'}
        restartPolicy: Never
        schedulerName: berth
  workerGroupSpecs:
  - groupName: test-group
    numOfHosts: 2
    replicas: 1
    template:
      spec:
        containers:
        - image: example
          name: tpu-0
          resources:
            limits: {google.com/tpu: '4'}
        nodeSelector: {cloud.google.com/gke-tpu-accelerator: tpu-v4-podslice, cloud.google.com/gke-tpu-topology: 2x2x2}
        restartPolicy: Never
        schedulerName: berth
---
apiVersion: ray.io/v1
kind: RayCluster
metadata: {name: test-cluster, namespace: ns-speech, uid: 8e2c9e53-cf39-4814-9e5f-ee4239ff2d1d}
spec:
  headGroupSpec:
    template:
      spec:
        containers:
        - image: example
          name: main
          resources:
            requests: {cpu: '1'}
        restartPolicy: Never
        schedulerName: berth
  workerGroupSpecs:
  - groupName: test-group
    numOfHosts: 2
    replicas: 1
    template:
      spec:
        containers:
        - image: example
          name: tpu-0
          resources:
            limits: {google.com/tpu: '4'}
        nodeSelector: {cloud.google.com/gke-tpu-accelerator: tpu-v4-podslice, cloud.google.com/gke-tpu-topology: 2x2x2}
        restartPolicy: Never
        schedulerName: berth
---
apiVersion: v1
kind: Pod
metadata:
  annotations: {berth.dev/domains: zone=sandbox, berth.dev/gpus: '2', berth.dev/standing: borrowing, berth.dev/term: '1',
    berth.dev/virtual-cluster: vision}
  name: guest
  namespace: ns-vision
  uid: da2b7c74-0358-4542-b99b-3086a1b36f97
spec:
  containers:
  - image: example
    name: main
    resources:
      claims:
      - {name: berth-gpus, request: gpus-0-to-0}
      limits: {nvidia.com/gpu: '1'}
      requests: {nvidia.com/gpu: '1'}
  nodeName: with-agent
  nodeSelector: {pool: agents}
  resourceClaims:
  - {name: berth-gpus, resourceClaimName: berth-024090da-a217-44b8-b49f-2c8164b4c13b}
  restartPolicy: Never
  schedulerName: berth
  tolerations:
  - {effect: NoSchedule, key: nvidia.com/gpu, operator: Exists}
---
apiVersion: v1
kind: Pod
metadata:
  annotations: {berth.dev/domains: 'block=u,subblock=1', berth.dev/gpus-chosen-by: device-plugin, berth.dev/placed: '2', berth.dev/standing: guaranteed,
    berth.dev/term: '1', berth.dev/virtual-cluster: vision}
  labels: {leaderworkerset.sigs.k8s.io/group-index: '0', leaderworkerset.sigs.k8s.io/name: serve, leaderworkerset.sigs.k8s.io/worker-index: '0'}
  name: serve-0
  namespace: ns-vision
  uid: ce1f8cce-584c-4c4a-8c23-89d5ac522c7e
spec:
  containers:
  - image: example
    name: main
    resources:
      limits: {nvidia.com/gpu: '1'}
      requests: {cpu: '2', nvidia.com/gpu: '1'}
  nodeName: u1-0
  restartPolicy: Never
  schedulerName: berth
  tolerations:
  - {effect: NoSchedule, key: nvidia.com/gpu, operator: Exists}
---
apiVersion: v1
kind: Pod
metadata:
  annotations: {berth.dev/domains: 'block=u,subblock=1', berth.dev/gpus-chosen-by: device-plugin, berth.dev/placed: '2', berth.dev/standing: guaranteed,
    berth.dev/term: '1', berth.dev/virtual-cluster: vision}
  labels: {leaderworkerset.sigs.k8s.io/group-index: '0', leaderworkerset.sigs.k8s.io/name: serve, leaderworkerset.sigs.k8s.io/worker-index: '1'}
  name: serve-0-1
  namespace: ns-vision
  uid: a69f4d5c-cf53-4f05-a608-8ecdbedf9c9f
spec:
  containers:
  - image: example
    name: main
    resources:
      limits: {nvidia.com/gpu: '1'}
      requests: {nvidia.com/gpu: '1'}
  nodeName: u1-0
  restartPolicy: Never
  schedulerName: berth
  tolerations:
  - {effect: NoSchedule, key: nvidia.com/gpu, operator: Exists}
---
apiVersion: v1
kind: Pod
metadata:
  annotations: {berth.dev/domains: 'block=u,subblock=1', berth.dev/gpus-chosen-by: device-plugin, berth.dev/placed: '2', berth.dev/standing: guaranteed,
    berth.dev/term: '1', berth.dev/virtual-cluster: vision}
  labels: {training.kubeflow.org/job-name: torch, training.kubeflow.org/operator-name: pytorchjob-controller, training.kubeflow.org/replica-index: '0',
    training.kubeflow.org/replica-type: master}
  name: torch-master-0
  namespace: ns-vision
  uid: 624174c3-5717-41e8-822e-ab0a28cffa34
spec:
  containers:
  - image: example
    name: main
    resources:
      limits: {nvidia.com/gpu: '1'}
      requests: {cpu: '2', nvidia.com/gpu: '1'}
  nodeName: u1-0
  restartPolicy: Never
  schedulerName: berth
  tolerations:
  - {effect: NoSchedule, key: nvidia.com/gpu, operator: Exists}
---
apiVersion: v1
kind: Pod
metadata:
  annotations: {berth.dev/domains: 'block=u,subblock=1', berth.dev/gpus-chosen-by: device-plugin, berth.dev/placed: '2', berth.dev/standing: guaranteed,
    berth.dev/term: '1', berth.dev/virtual-cluster: vision}
  labels: {training.kubeflow.org/job-name: torch, training.kubeflow.org/operator-name: pytorchjob-controller, training.kubeflow.org/replica-index: '0',
    training.kubeflow.org/replica-type: worker}
  name: torch-worker-0
  namespace: ns-vision
  uid: 412b1aed-68f1-4faa-90ca-47d23148fedf
spec:
  containers:
  - image: example
    name: main
    resources:
      limits: {nvidia.com/gpu: '1'}
      requests: {nvidia.com/gpu: '1'}
  nodeName: u1-0
  restartPolicy: Never
  schedulerName: berth
  tolerations:
  - {effect: NoSchedule, key: nvidia.com/gpu, operator: Exists}
---
apiVersion: v1
kind: Pod
metadata:
  annotations: {batch.kubernetes.io/job-completion-index: '0', berth.dev/domains: 'block=u,subblock=0', berth.dev/gpus-chosen-by: device-plugin,
    berth.dev/placed: '2', berth.dev/require-topology: subblock, berth.dev/standing: guaranteed, berth.dev/term: '1', berth.dev/virtual-cluster: vision}
  labels: {batch.kubernetes.io/controller-uid: c7d1e384-527c-4383-b705-3860cbedbc32, batch.kubernetes.io/job-completion-index: '0',
    batch.kubernetes.io/job-name: train}
  name: train-0-94rbc
  namespace: ns-vision
  ownerReferences:
  - {apiVersion: batch/v1, blockOwnerDeletion: true, controller: true, kind: Job, name: train, uid: c7d1e384-527c-4383-b705-3860cbedbc32}
  uid: ae1d0048-4701-4164-859b-95b8cf90b227
spec:
  containers:
  - env:
    - name: JOB_COMPLETION_INDEX
      valueFrom:
        fieldRef: {apiVersion: v1, fieldPath: 'metadata.labels[''batch.kubernetes.io/job-completion-index'']'}
    image: example
    name: main
    resources:
      limits: {nvidia.com/gpu: '4'}
      requests: {nvidia.com/gpu: '4'}
  hostname: train-0
  nodeName: u0-1
  restartPolicy: Never
  schedulerName: berth
  tolerations:
  - {effect: NoSchedule, key: nvidia.com/gpu, operator: Exists}
---
apiVersion: v1
kind: Pod
metadata:
  annotations: {batch.kubernetes.io/job-completion-index: '1', berth.dev/domains: 'block=u,subblock=0', berth.dev/gpus-chosen-by: device-plugin,
    berth.dev/placed: '2', berth.dev/require-topology: subblock, berth.dev/standing: guaranteed, berth.dev/term: '1', berth.dev/virtual-cluster: vision}
  labels: {batch.kubernetes.io/controller-uid: c7d1e384-527c-4383-b705-3860cbedbc32, batch.kubernetes.io/job-completion-index: '1',
    batch.kubernetes.io/job-name: train}
  name: train-1-lxgqb
  namespace: ns-vision
  ownerReferences:
  - {apiVersion: batch/v1, blockOwnerDeletion: true, controller: true, kind: Job, name: train, uid: c7d1e384-527c-4383-b705-3860cbedbc32}
  uid: 8258f30f-e8c4-474c-b200-5853f1674947
spec:
  containers:
  - env:
    - name: JOB_COMPLETION_INDEX
      valueFrom:
        fieldRef: {apiVersion: v1, fieldPath: 'metadata.labels[''batch.kubernetes.io/job-completion-index'']'}
    image: example
    name: main
    resources:
      limits: {nvidia.com/gpu: '4'}
      requests: {nvidia.com/gpu: '4'}
  hostname: train-1
  nodeName: u0-2
  restartPolicy: Never
  schedulerName: berth
  tolerations:
  - {effect: NoSchedule, key: nvidia.com/gpu, operator: Exists}
---
apiVersion: v1
kind: Pod
metadata:
  annotations: {batch.kubernetes.io/job-completion-index: '0', berth.dev/domains: 'block=u,subblock=1', berth.dev/gpus-chosen-by: device-plugin,
    berth.dev/standing: borrowing, berth.dev/term: '1', berth.dev/virtual-cluster: speech}
  labels: {batch.kubernetes.io/controller-uid: 87f23197-8810-4844-be70-6b128ab0c111, batch.kubernetes.io/job-completion-index: '0',
    batch.kubernetes.io/job-name: borrower}
  name: borrower-0-lnbz8
  namespace: ns-speech
  ownerReferences:
  - {apiVersion: batch/v1, blockOwnerDeletion: true, controller: true, kind: Job, name: borrower, uid: 87f23197-8810-4844-be70-6b128ab0c111}
  uid: e492ca37-b450-4df2-9f4a-fdb0d4e0c636
spec:
  containers:
  - env:
    - name: JOB_COMPLETION_INDEX
      valueFrom:
        fieldRef: {apiVersion: v1, fieldPath: 'metadata.labels[''batch.kubernetes.io/job-completion-index'']'}
    image: example
    name: main
    resources:
      limits: {nvidia.com/gpu: '4'}
      requests: {nvidia.com/gpu: '4'}
  hostname: borrower-0
  nodeName: u1-1
  restartPolicy: Never
  schedulerName: berth
  tolerations:
  - {effect: NoSchedule, key: nvidia.com/gpu, operator: Exists}
---
apiVersion: v1
kind: Pod
metadata:
  annotations: {berth.dev/domains: 'block=u,subblock=1', berth.dev/gpus-chosen-by: device-plugin, berth.dev/standing: borrowing,
    berth.dev/term: '1', berth.dev/virtual-cluster: speech}
  name: late-borrower
  namespace: ns-speech
  uid: 4307b7ee-e6f1-44e7-8b3e-587e455f1a40
spec:
  containers:
  - image: example
    name: main
    resources:
      limits: {nvidia.com/gpu: '4'}
      requests: {nvidia.com/gpu: '4'}
  nodeName: u1-2
  restartPolicy: Never
  schedulerName: berth
  tolerations:
  - {effect: NoSchedule, key: nvidia.com/gpu, operator: Exists}
---
apiVersion: v1
kind: Pod
metadata:
  annotations: {berth.dev/domains: zone=sandbox, berth.dev/gpus: '0', berth.dev/standing: guaranteed, berth.dev/term: '1',
    berth.dev/virtual-cluster: speech}
  name: notebook
  namespace: ns-speech
  uid: 8e13a92f-987e-425c-a7cb-f07c5b5c7c04
spec:
  containers:
  - image: example
    name: main
    resources:
      claims:
      - {name: berth-gpus, request: gpus-0-to-0}
      limits: {nvidia.com/gpu: '1'}
      requests: {nvidia.com/gpu: '1'}
  nodeName: with-agent
  nodeSelector: {pool: agents}
  resourceClaims:
  - {name: berth-gpus, resourceClaimName: berth-eb13251b-c58a-4abb-b9c7-ae7dbc42d159}
  restartPolicy: Never
  schedulerName: berth
  tolerations:
  - {effect: NoSchedule, key: nvidia.com/gpu, operator: Exists}
---
apiVersion: v1
kind: Pod
metadata:
  annotations: {berth.dev/domains: 'block=u,subblock=0', berth.dev/gang: pair, berth.dev/gang-size: '2', berth.dev/gpus-chosen-by: device-plugin,
    berth.dev/placed: '2', berth.dev/rank: '0', berth.dev/standing: guaranteed, berth.dev/term: '1', berth.dev/virtual-cluster: speech}
  name: pair-0
  namespace: ns-speech
  uid: 6051f306-0349-40dc-9f9d-d675c5dd31b2
spec:
  containers:
  - image: example
    name: main
    resources:
      limits: {nvidia.com/gpu: '1'}
      requests: {nvidia.com/gpu: '1'}
  nodeName: u0-0
  restartPolicy: Never
  schedulerName: berth
  tolerations:
  - {effect: NoSchedule, key: nvidia.com/gpu, operator: Exists}
---
apiVersion: v1
kind: Pod
metadata:
  annotations: {berth.dev/domains: 'block=u,subblock=0', berth.dev/gang: pair, berth.dev/gang-size: '2', berth.dev/gpus-chosen-by: device-plugin,
    berth.dev/placed: '2', berth.dev/rank: '1', berth.dev/standing: guaranteed, berth.dev/term: '1', berth.dev/virtual-cluster: speech}
  name: pair-1
  namespace: ns-speech
  uid: bfc09f36-cc6f-4433-9724-019ffd701326
spec:
  containers:
  - image: example
    name: main
    resources:
      limits: {nvidia.com/gpu: '1'}
      requests: {nvidia.com/gpu: '1'}
  nodeName: u0-0
  restartPolicy: Never
  schedulerName: berth
  tolerations:
  - {effect: NoSchedule, key: nvidia.com/gpu, operator: Exists}
---
apiVersion: v1
kind: Pod
metadata:
  annotations: {berth.dev/domains: zone=sandbox, berth.dev/gpu-memory: 20Gi, berth.dev/gpus: '1', berth.dev/standing: guaranteed,
    berth.dev/term: '1', berth.dev/virtual-cluster: speech}
  name: share
  namespace: ns-speech
  uid: 53ba9563-ae4b-4c16-830e-9e86ccfc486a
spec:
  containers:
  - image: example
    name: main
    resources:
      claims:
      - {name: berth-gpus, request: gpus-0-to-0}
  nodeName: with-agent
  nodeSelector: {pool: agents}
  resourceClaims:
  - {name: berth-gpus, resourceClaimName: berth-d68bf778-c610-439d-ab4c-f5fcc29f32c8}
  restartPolicy: Never
  schedulerName: berth
  tolerations:
  - {effect: NoSchedule, key: nvidia.com/gpu, operator: Exists}
---
apiVersion: v1
kind: Pod
metadata:
  annotations: {berth.dev/domains: 'block=u,subblock=0', berth.dev/placed: '3', berth.dev/standing: guaranteed, berth.dev/term: '1',
    berth.dev/virtual-cluster: speech}
  labels: {ray.io/cluster: test-cluster, ray.io/group: headgroup, ray.io/node-type: head}
  name: test-cluster-head
  namespace: ns-speech
  uid: 22b233cb-8569-4bc7-ae99-08182c1bd6f6
spec:
  containers:
  - image: example
    name: main
    resources:
      requests: {cpu: '1'}
  nodeName: u0-0
  restartPolicy: Never
  schedulerName: berth
---
apiVersion: v1
kind: Pod
metadata:
  annotations: {berth.dev/domains: tpu-slice=slice, berth.dev/placed: '3', berth.dev/standing: guaranteed, berth.dev/term: '1',
    berth.dev/virtual-cluster: speech}
  labels: {ray.io/cluster: test-cluster, ray.io/group: test-group, ray.io/node-type: worker, replicaIndex: test-group-0}
  name: tpu-a
  namespace: ns-speech
  uid: cc0c4549-38d0-42cf-910a-6e7596e382ef
spec:
  containers:
  - env:
    - {name: TPU_WORKER_HOSTNAMES, value: 'test-group-0-0.peers,test-group-0-1.peers'}
    - {name: TPU_WORKER_ID, value: '0'}
    - {name: TPU_NAME, value: test-group-0}
    - name: TPU_DEVICE_PLUGIN_HOST_IP
      valueFrom:
        fieldRef: {apiVersion: v1, fieldPath: status.hostIP}
    - {name: TPU_DEVICE_PLUGIN_ADDR, value: '$(TPU_DEVICE_PLUGIN_HOST_IP):2112'}
    image: example
    name: tpu-0
    resources:
      limits: {google.com/tpu: '4'}
      requests: {google.com/tpu: '4'}
  hostname: test-group-0-0
  nodeName: slice-0
  nodeSelector: {cloud.google.com/gke-tpu-accelerator: tpu-v4-podslice, cloud.google.com/gke-tpu-topology: 2x2x2}
  restartPolicy: Never
  schedulerName: berth
  subdomain: peers
  tolerations:
  - {effect: NoSchedule, key: google.com/tpu, operator: Exists}
---
apiVersion: v1
kind: Pod
metadata:
  annotations: {berth.dev/domains: tpu-slice=slice, berth.dev/placed: '3', berth.dev/standing: guaranteed, berth.dev/term: '1',
    berth.dev/virtual-cluster: speech}
  labels: {ray.io/cluster: test-cluster, ray.io/group: test-group, ray.io/node-type: worker, replicaIndex: test-group-0}
  name: tpu-b
  namespace: ns-speech
  uid: ff59f743-d140-46de-85c1-5e9a1aa0e9d8
spec:
  containers:
  - env:
    - {name: TPU_WORKER_HOSTNAMES, value: 'test-group-0-0.peers,test-group-0-1.peers'}
    - {name: TPU_WORKER_ID, value: '1'}
    - {name: TPU_NAME, value: test-group-0}
    - name: TPU_DEVICE_PLUGIN_HOST_IP
      valueFrom:
        fieldRef: {apiVersion: v1, fieldPath: status.hostIP}
    - {name: TPU_DEVICE_PLUGIN_ADDR, value: '$(TPU_DEVICE_PLUGIN_HOST_IP):2112'}
    image: example
    name: tpu-0
    resources:
      limits: {google.com/tpu: '4'}
      requests: {google.com/tpu: '4'}
  hostname: test-group-0-1
  nodeName: slice-1
  nodeSelector: {cloud.google.com/gke-tpu-accelerator: tpu-v4-podslice, cloud.google.com/gke-tpu-topology: 2x2x2}
  restartPolicy: Never
  schedulerName: berth
  subdomain: peers
  tolerations:
  - {effect: NoSchedule, key: google.com/tpu, operator: Exists}
---
apiVersion: v1
kind: Pod
metadata:
  annotations: {berth.dev/domains: 'block=u,subblock=0', berth.dev/gpus-chosen-by: device-plugin, berth.dev/placed: '2', berth.dev/standing: guaranteed,
    berth.dev/term: '1', berth.dev/virtual-cluster: speech}
  labels: {batch.kubernetes.io/job-completion-index: '0', jobset.sigs.k8s.io/job-index: '0', jobset.sigs.k8s.io/job-key: key-tune-0,
    jobset.sigs.k8s.io/jobset-name: tune, jobset.sigs.k8s.io/replicatedjob-name: w}
  name: tune-w-0-0
  namespace: ns-speech
  uid: bee49906-47dd-4a15-a87b-a4dcdd0d23b8
spec:
  containers:
  - image: example
    name: main
    resources:
      limits: {nvidia.com/gpu: '1'}
      requests: {nvidia.com/gpu: '1'}
  nodeName: u0-0
  restartPolicy: Never
  schedulerName: berth
  tolerations:
  - {effect: NoSchedule, key: nvidia.com/gpu, operator: Exists}
---
apiVersion: v1
kind: Pod
metadata:
  annotations: {berth.dev/domains: 'block=u,subblock=0', berth.dev/gpus-chosen-by: device-plugin, berth.dev/placed: '2', berth.dev/standing: guaranteed,
    berth.dev/term: '1', berth.dev/virtual-cluster: speech}
  labels: {batch.kubernetes.io/job-completion-index: '1', jobset.sigs.k8s.io/job-index: '0', jobset.sigs.k8s.io/job-key: key-tune-0,
    jobset.sigs.k8s.io/jobset-name: tune, jobset.sigs.k8s.io/replicatedjob-name: w}
  name: tune-w-0-1
  namespace: ns-speech
  uid: a018fb36-7fe7-4648-a07d-f779ac3b8e8e
spec:
  containers:
  - image: example
    name: main
    resources:
      limits: {nvidia.com/gpu: '1'}
      requests: {nvidia.com/gpu: '1'}
  nodeName: u0-0
  restartPolicy: Never
  schedulerName: berth
  tolerations:
  - {effect: NoSchedule, key: nvidia.com/gpu, operator: Exists}
---
apiVersion: resource.k8s.io/v1
kind: ResourceClaim
metadata:
  name: berth-024090da-a217-44b8-b49f-2c8164b4c13b
  namespace: ns-vision
  ownerReferences:
  - {apiVersion: v1, controller: true, kind: Pod, name: guest, uid: da2b7c74-0358-4542-b99b-3086a1b36f97}
  uid: fd4766bd-ce46-4e4e-a6d9-5b23fb7d6be6
spec:
  devices:
    requests:
    - exactly: {allocationMode: ExactCount, count: 1, deviceClassName: gpu.berth.dev}
      name: gpus-0-to-0
status:
  allocation:
    devices:
      results:
      - {device: gpu-98f49095-9822-5422-8b3c-6935f01538f8, driver: gpu.berth.dev, pool: with-agent, request: gpus-0-to-0}
    nodeSelector:
      nodeSelectorTerms:
      - matchFields:
        - key: metadata.name
          operator: In
          values: [with-agent]
  reservedFor:
  - {name: guest, resource: pods, uid: da2b7c74-0358-4542-b99b-3086a1b36f97}
---
apiVersion: resource.k8s.io/v1
kind: ResourceClaim
metadata:
  name: berth-d68bf778-c610-439d-ab4c-f5fcc29f32c8
  namespace: ns-speech
  ownerReferences:
  - {apiVersion: v1, controller: true, kind: Pod, name: share, uid: 53ba9563-ae4b-4c16-830e-9e86ccfc486a}
  uid: 50cf4b54-9249-4d6d-9c55-84ed771f888f
spec:
  devices:
    requests:
    - exactly: {allocationMode: ExactCount, count: 1, deviceClassName: gpu.berth.dev}
      name: gpus-0-to-0
status:
  allocation:
    devices:
      config:
      - opaque:
          driver: gpu.berth.dev
          parameters: {memory: 20Gi}
        source: FromClaim
      results:
      - {device: gpu-ff21f285-45b8-5707-b8cc-4727a5ba5da7, driver: gpu.berth.dev, pool: with-agent, request: gpus-0-to-0}
    nodeSelector:
      nodeSelectorTerms:
      - matchFields:
        - key: metadata.name
          operator: In
          values: [with-agent]
  reservedFor:
  - {name: share, resource: pods, uid: 53ba9563-ae4b-4c16-830e-9e86ccfc486a}
---
apiVersion: resource.k8s.io/v1
kind: ResourceClaim
metadata:
  name: berth-eb13251b-c58a-4abb-b9c7-ae7dbc42d159
  namespace: ns-speech
  ownerReferences:
  - {apiVersion: v1, controller: true, kind: Pod, name: notebook, uid: 8e13a92f-987e-425c-a7cb-f07c5b5c7c04}
  uid: ce8a019c-350c-4f65-a79b-bdc95c81aaef
spec:
  devices:
    requests:
    - exactly: {allocationMode: ExactCount, count: 1, deviceClassName: gpu.berth.dev}
      name: gpus-0-to-0
status:
  allocation:
    devices:
      results:
      - {device: gpu-1b671048-f040-53c5-85af-e177c607ae22, driver: gpu.berth.dev, pool: with-agent, request: gpus-0-to-0}
    nodeSelector:
      nodeSelectorTerms:
      - matchFields:
        - key: metadata.name
          operator: In
          values: [with-agent]
  reservedFor:
  - {name: notebook, resource: pods, uid: 8e13a92f-987e-425c-a7cb-f07c5b5c7c04}
---
apiVersion: v1
kind: ConfigMap
metadata:
  labels: {ray.io/cluster: test-cluster, ray.io/group: test-group}
  name: berth-tpu-ids-7121b91c4eb0509f
  namespace: ns-speech
  ownerReferences:
  - {apiVersion: ray.io/v1, kind: RayCluster, name: test-cluster, uid: 8e2c9e53-cf39-4814-9e5f-ee4239ff2d1d}
  uid: b710cfd6-65d6-47be-b8b6-8856f1afedda
---
apiVersion: v1
data: {0-0: '4952158536.621597'}
kind: ConfigMap
metadata:
  labels: {ray.io/cluster: starting, ray.io/group: test-group}
  name: berth-tpu-ids-e114f79f8c422daa
  namespace: ns-speech
  ownerReferences:
  - {apiVersion: ray.io/v1, kind: RayCluster, name: starting, uid: 7e20f649-d340-4da8-a319-98325c91994c}
  uid: 7db75541-1a92-4b8e-9227-1008bc044f3c
