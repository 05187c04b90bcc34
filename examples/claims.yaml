# A node with two GPUs and two NICs from DRA drivers, and a pod that asks for a GPU with the NIC on its PCIe root.
apiVersion: v1
kind: Node
metadata: {name: n1}
status:
  allocatable: {cpu: 64, memory: 512Gi}
---
apiVersion: resource.k8s.io/v1
kind: ResourceSlice
metadata: {name: n1-gpus}
spec:
  driver: gpu.nvidia.com
  nodeName: n1
  pool: {name: n1, generation: 1, resourceSliceCount: 1}
  devices:
    - name: gpu-0
      attributes:
        productName: {string: NVIDIA H100 80GB HBM3}
        resource.kubernetes.io/pcieRoot: {string: "pci0000:00"}
      capacity: {memory: {value: 80Gi}}
    - name: gpu-1
      attributes:
        productName: {string: NVIDIA H100 80GB HBM3}
        resource.kubernetes.io/pcieRoot: {string: "pci0001:00"}
      capacity: {memory: {value: 80Gi}}
---
apiVersion: resource.k8s.io/v1
kind: ResourceSlice
metadata: {name: n1-nics}
spec:
  driver: dra.net
  nodeName: n1
  pool: {name: n1, generation: 1, resourceSliceCount: 1}
  devices:
    - name: eth0
      attributes:
        rdma: {bool: false}
        resource.kubernetes.io/pcieRoot: {string: "pci0000:00"}
    - name: eth1
      attributes:
        rdma: {bool: true}
        resource.kubernetes.io/pcieRoot: {string: "pci0001:00"}
---
apiVersion: resource.k8s.io/v1
kind: DeviceClass
metadata: {name: gpu.nvidia.com}
spec:
  selectors:
    - cel: {expression: "device.driver == 'gpu.nvidia.com'"}
---
apiVersion: resource.k8s.io/v1
kind: DeviceClass
metadata: {name: rdma}
spec:
  selectors:
    - cel: {expression: "device.driver == 'dra.net' && device.attributes['dra.net'].rdma"}
---
apiVersion: resource.k8s.io/v1
kind: ResourceClaimTemplate
metadata: {name: gpu-and-nic}
spec:
  spec:
    devices:
      requests:
        - {name: gpu, exactly: {deviceClassName: gpu.nvidia.com}}
        - {name: nic, exactly: {deviceClassName: rdma}}
      constraints:
        - matchAttribute: resource.kubernetes.io/pcieRoot
---
apiVersion: v1
kind: Pod
metadata: {name: train}
spec:
  schedulerName: berth
  resourceClaims:
    - {name: pair, resourceClaimTemplateName: gpu-and-nic}
  containers:
    - name: main
      image: example
      resources:
        claims: [{name: pair}]
