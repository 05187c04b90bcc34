apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: virtualclusters.berth.dev
spec:
  group: berth.dev
  scope: Cluster
  names:
    kind: VirtualCluster
    plural: virtualclusters
    singular: virtualcluster
    shortNames: [vc]
  versions:
    - name: v1alpha1
      served: true
      storage: true
      subresources:
        status: {}
      additionalPrinterColumns:
        - {name: Parent, type: string, jsonPath: .spec.parent, priority: 1}
        - {name: Guaranteed, type: integer, jsonPath: .status.guaranteed}
        - {name: Used, type: number, jsonPath: .status.used}
        - {name: Borrowed, type: number, jsonPath: .status.borrowed}
        - {name: Unseated, type: integer, jsonPath: .status.unseated}
        - {name: Message, type: string, jsonPath: .status.message}
        - {name: Age, type: date, jsonPath: .metadata.creationTimestamp}
      schema:
        openAPIV3Schema:
          description: A team's guaranteed devices, the sizes that its pods come in, and how much it borrows and lends.
          type: object
          required: [spec]
          x-kubernetes-validations:
            - rule: "!has(self.spec.parent) || self.spec.parent != self.metadata.name"
              message: a virtual cluster cannot be its own parent
          properties:
            metadata:
              type: object
              properties:
                name: {type: string, maxLength: 253}
            spec:
              description: What the team is promised, and its rules.
              type: object
              properties:
                parent:
                  description: >-
                    The virtual cluster that is its department. A department's teams come before all others on the
                    idle devices of any of them.
                  type: string
                  maxLength: 253
                namespaces:
                  description: Only pods in these namespaces may use it.
                  type: array
                  items:
                    type: string
                    maxLength: 63
                    pattern: '^[a-z0-9]([-a-z0-9]*[a-z0-9])?$'
                queues:
                  description: >-
                    Kueue's, KAI's or Volcano's queues that lead to it, as NAME, or NAMESPACE/NAME for one of its
                    namespaces. With any, a pod of that namespace that names an unknown queue is refused.
                  type: array
                  items: {type: string, minLength: 1, maxLength: 320}
                guarantees:
                  description: The cells that it owns.
                  type: array
                  maxItems: 1000
                  items:
                    type: object
                    x-kubernetes-validations:
                      - rule: has(self.gpus) != has(self.tpuType)
                        message: give either gpus or tpuType
                      - rule: '!(has(self.gpuType) && has(self.tpuType))'
                        message: give gpuType or tpuType, not both
                    properties:
                      gpuType:
                        description: The allowed types, as in H100 or A100-80GB,H100. By default, any.
                        type: string
                        maxLength: 1024
                      gpus:
                        description: The GPUs in one cell.
                        type: integer
                        minimum: 1
                        maximum: 1000000
                      tpuType:
                        description: A TPU slice, as in v5p-128.
                        type: string
                        minLength: 1
                      within:
                        description: >-
                          A level that holds the whole cell, such as node or subblock; or the worst link between
                          its GPUs, such as NVLINK. By default, anywhere.
                        type: string
                      count:
                        description: How many such cells. By default, 1.
                        type: integer
                        minimum: 0
                        maximum: 20000
                      from:
                        description: When it starts, as in 2027-01-05T08:00:00Z. By default, at once.
                        type: string
                        maxLength: 64
                        x-kubernetes-validations:
                          - rule: self.matches('(?i)[:0-9]{5}([.][0-9]+)?(Z|[+-][0-9]{2}:?[0-9]{2})$')
                            message: it needs a time and a time zone; write it like 2027-01-05T08:00:00Z, or end it with +01:00
                      until:
                        description: When it ends. Its work then borrows. By default, never.
                        type: string
                        maxLength: 64
                        x-kubernetes-validations:
                          - rule: self.matches('(?i)[:0-9]{5}([.][0-9]+)?(Z|[+-][0-9]{2}:?[0-9]{2})$')
                            message: it needs a time and a time zone; write it like 2027-01-05T08:00:00Z, or end it with +01:00
                      nodeSelector:
                        description: Labels that the cell's nodes must have.
                        type: object
                        additionalProperties: {type: string}
                      tolerations:
                        description: Taints that the cell's nodes may have, besides the accelerator's own.
                        type: array
                        items:
                          type: object
                          properties:
                            key: {type: string, description: 'The taint''s key. With none and Exists, every taint.'}
                            operator: {type: string, enum: [Equal, Exists], description: 'By default, Equal.'}
                            value: {type: string, description: 'The taint''s value, for Equal.'}
                            effect:
                              description: By default, any.
                              type: string
                              enum: ['', NoSchedule, PreferNoSchedule, NoExecute]
                skus:
                  description: Sizes that a pod can ask for with the annotation berth.dev/sku.
                  type: array
                  maxItems: 256
                  x-kubernetes-list-type: map
                  x-kubernetes-list-map-keys: [name]
                  items:
                    type: object
                    required: [name]
                    x-kubernetes-validations:
                      - rule: has(self.memory) || !has(self.memoryLimit)
                        message: memoryLimit needs memory, which is the part that is guaranteed
                      # Berth reads more spellings than Kubernetes does, and reports on the others in the status.
                      - rule: >-
                          !has(self.memory) || !has(self.memoryLimit)
                          || !isQuantity(string(self.memory)) || !isQuantity(string(self.memoryLimit))
                          || !quantity(string(self.memoryLimit)).isLessThan(quantity(string(self.memory)))
                        message: memoryLimit is below memory; raise it, or write host
                    properties:
                      name:
                        description: What a pod gives as its berth.dev/sku.
                        type: string
                        minLength: 1
                        maxLength: 253
                      gpus:
                        description: Whole GPUs; or, beside gpuMemory, how many GPUs the share is on.
                        type: integer
                        minimum: 0
                        maximum: 1000000
                      gpuMemory:
                        description: A share of a GPU's memory, as in 10Gi.
                        x-kubernetes-int-or-string: true
                        maxLength: 64
                        pattern: '^[0-9.]+([eE][0-9]+)? *([kKmMgGtTpPeE][iI]?)?[bB]?$'
                        x-kubernetes-validations: &at-least-a-mebibyte
                          - rule: "!isQuantity(string(self)) || !quantity(string(self)).isLessThan(quantity('1Mi'))"
                            message: this is under 1 MiB; write it like 40Gi
                      cpu:
                        description: The CPU request, as in 4, 0.5 or 500m.
                        # It has no type because int-or-string would refuse 0.5.
                        x-kubernetes-preserve-unknown-fields: true
                        minimum: 0
                        pattern: '^([0-9]+\.?[0-9]*|\.[0-9]+)m?$'
                      memory:
                        description: The memory request, which is what is guaranteed and counted.
                        x-kubernetes-int-or-string: true
                        maxLength: 64
                        pattern: '^[0-9.]+([eE][0-9]+)? *([kKmMgGtTpPeE][iI]?)?[bB]?$'
                        x-kubernetes-validations: *at-least-a-mebibyte
                      memoryLimit:
                        description: >-
                          The memory limit: a size, or host for what the largest eligible node can spare.
                          By default, the same as memory.
                        x-kubernetes-int-or-string: true
                        maxLength: 64
                        pattern: '^(host|[0-9.]+([eE][0-9]+)? *([kKmMgGtTpPeE][iI]?)?[bB]?)$'
                borrowing:
                  description: Its use of idle devices beyond its guarantees.
                  type: object
                  properties:
                    limits:
                      description: The most devices that it may borrow, by type, or "*" for all. By default, there is no limit.
                      type: object
                      additionalProperties: {type: integer, minimum: 0}
                    weight:
                      description: Its share of idle devices, relative to other borrowers. By default, 1.
                      type: number
                      minimum: 0
                    maxPriority:
                      description: Against other teams, its pods' priorities count only up to this. By default, 0.
                      type: integer
                      minimum: -2147483648
                      maximum: 2147483647
                lending:
                  description: Other teams' use of its idle devices.
                  type: object
                  properties:
                    limits:
                      description: The most of its idle devices that others may be on, by type. By default, all.
                      type: object
                      additionalProperties: {type: integer, minimum: 0, maximum: 1000000}
                jobs:
                  description: What its jobs get unless they say otherwise.
                  type: object
                  properties:
                    gpuTypes:
                      description: The GPU models for pods that name none.
                      type: array
                      maxItems: 64
                      items: {type: string, minLength: 1, maxLength: 253}
                    defaultRuntime:
                      description: The berth.dev/max-runtime of jobs that state none, such as 24h. By default, maxRuntime.
                      type: string
                      maxLength: 32
                    maxRuntime:
                      description: The longest berth.dev/max-runtime that a job may state, such as 7d.
                      type: string
                      maxLength: 32
                    idleAfter:
                      description: >-
                        A duration, such as 2h. A gang whose GPUs have been idle this long is warned, and is ended
                        when another job waits for them. Only the agent's nodes report idleness.
                      type: string
                      maxLength: 32
            status:
              description: How it stands, as the scheduler last wrote.
              type: object
              properties:
                guaranteed:
                  description: The GPUs that it is promised.
                  type: integer
                used:
                  description: The GPUs that its guaranteed pods use.
                  type: number
                borrowed:
                  description: The GPUs that its other pods use.
                  type: number
                unseated:
                  description: The promised GPUs that no healthy device stands behind.
                  type: integer
                message:
                  description: The first of its problems.
                  type: string
                problems:
                  description: Each guarantee that is short, and why, and anything wrong with the spec.
                  type: array
                  items: {type: string}
                fairShare:
                  description: What it has borrowed lately, which decides its turn among those who want to borrow.
                  type: object
                  required: [borrowedDeviceHours, at]
                  properties:
                    borrowedDeviceHours:
                      description: Halved each week. For a department, only what is beyond the sum of its guarantees.
                      type: number
                    at:
                      description: When that was so.
                      type: string
                      format: date-time
                cells:
                  description: Where its occupied cells are, and what runs in them. A restarted scheduler reads this.
                  type: array
                  items:
                    type: object
                    required: [guarantee]
                    properties:
                      guarantee: {type: string, description: The guarantee that it is a cell of.}
                      idle: {type: integer, description: How many cells of that guarantee have no work in them.}
                      gangs:
                        description: The gangs that run in it, with digests in place of their names.
                        type: array
                        items: {type: string}
                      seats:
                        description: Its parts, each on one node.
                        type: array
                        items:
                          type: object
                          required: [size]
                          properties:
                            size: {type: integer, description: Its number of devices.}
                            whole: {type: boolean, description: Whether it takes a whole node.}
                            node: {type: string, description: 'Its node, if it has one.'}
                            gpus:
                              description: The indices of its devices on that node.
                              type: array
                              items: {type: integer}
