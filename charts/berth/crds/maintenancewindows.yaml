apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: maintenancewindows.berth.dev
spec:
  group: berth.dev
  scope: Cluster
  names:
    kind: MaintenanceWindow
    plural: maintenancewindows
    singular: maintenancewindow
    shortNames: [mw]
  versions:
    - name: v1alpha1
      served: true
      storage: true
      additionalPrinterColumns:
        - {name: Start, type: string, jsonPath: .spec.start}
        - {name: Duration, type: string, jsonPath: .spec.duration}
        - {name: Every, type: string, jsonPath: .spec.every}
        - {name: Nodes, type: string, jsonPath: .spec.nodeSelector}
        - {name: Age, type: date, jsonPath: .metadata.creationTimestamp}
      schema:
        openAPIV3Schema:
          description: A time during which some nodes run none of Berth's gangs. They come back by themselves.
          type: object
          required: [spec]
          properties:
            spec:
              description: Which nodes, and when.
              type: object
              required: [start, duration]
              properties:
                nodeSelector:
                  description: The labels of its nodes. Without it, every node.
                  type: object
                  additionalProperties: {type: string}
                start:
                  description: When it first opens, as in 2027-01-07T06:00:00Z.
                  type: string
                  maxLength: 64
                  x-kubernetes-validations:
                    - rule: self.matches('(?i)[:0-9]{5}([.][0-9]+)?(Z|[+-][0-9]{2}:?[0-9]{2})$')
                      message: it needs a time and a time zone; write it like 2027-01-07T06:00:00Z, or end it with +01:00
                duration:
                  description: How long it stays open, as in 90m or 4h.
                  type: string
                  pattern: '^([0-9]+([.][0-9]+)?[smhdSMHD]){1,4}$'
                every:
                  description: From one start to the next, as in 7d. Without it, it happens once.
                  type: string
                  pattern: '^([0-9]+([.][0-9]+)?[smhdSMHD]){1,4}$'
