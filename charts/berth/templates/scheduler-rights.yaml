{{ include "berth.account" (list $ "scheduler") }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: berth-scheduler
  labels: {{- include "berth.labels" "scheduler" | nindent 4 }}
rules:
  # It must be allowed to list a kind even to learn that the cluster does not serve it.
  - {apiGroups: [""], resources: [nodes, namespaces, persistentvolumes, resourcequotas], verbs: [list, watch]}
  - {apiGroups: [apps], resources: [replicasets, statefulsets], verbs: [list, watch]}
  - {apiGroups: [berth.dev], resources: [virtualclusters, maintenancewindows], verbs: [list, watch]}
  - {apiGroups: [grove.io], resources: [podcliquesets, podcliques, podcliquescalinggroups], verbs: [list, watch]}
  - {apiGroups: [scheduler.grove.io], resources: [podgangs], verbs: [list, watch]}
  - {apiGroups: [policy], resources: [poddisruptionbudgets], verbs: [list, watch]}
  - {apiGroups: [resource.k8s.io], resources: [resourceslices, deviceclasses, devicetaintrules, resourceclaimtemplates], verbs: [list, watch]}
  - {apiGroups: [storage.k8s.io], resources: [storageclasses, csidrivers, csinodes, volumeattachments], verbs: [list, watch]}
  - {apiGroups: [scheduling.k8s.io], resources: [workloads], verbs: [list, watch]}
  - apiGroups: [scheduling.k8s.io, scheduling.volcano.sh, scheduling.x-k8s.io, scheduling.sigs.k8s.io, scheduling.run.ai]
    resources: [podgroups]
    verbs: [list, watch]
  # To bind and evict, and to say why.
  - {apiGroups: [""], resources: [pods], verbs: [get, list, watch, patch, delete]}
  - {apiGroups: [""], resources: [pods/binding, pods/eviction, events], verbs: [create]}
  - {apiGroups: [""], resources: [pods/status], verbs: [patch]}
  - {apiGroups: [berth.dev], resources: [virtualclusters/status], verbs: [patch]}
  # To learn that a Job which another was to follow had succeeded before it was deleted.
  - {apiGroups: [""], resources: [events], verbs: [list]}
  # To keep autoscalers from removing a node, by annotations.
  - {apiGroups: [""], resources: [nodes], verbs: [patch]}
  # To label a team's namespaces. The policy berth-namespaces keeps it to that label.
  - {apiGroups: [""], resources: [namespaces], verbs: [patch]}
  # To take its APIService away while that keeps namespaces from being deleted, and to put it back.
  - apiGroups: [apiregistration.k8s.io]
    resources: [apiservices]
    resourceNames: [v1alpha1.reports.berth.dev]
    verbs: [get, create, patch, delete]
  # To give a pod its devices, and a volume its node. It adds a claim's finalizer, and deletes only claims for extended resources.
  - {apiGroups: [resource.k8s.io], resources: [resourceclaims], verbs: [get, list, watch, create, update, patch, delete]}
  # Since Kubernetes 1.36, an allocation needs both.
  - {apiGroups: [resource.k8s.io], resources: [resourceclaims/status, resourceclaims/binding], verbs: [update, patch]}
  - {apiGroups: [""], resources: [persistentvolumeclaims], verbs: [list, watch, patch]}
  # To suspend a workload that is evicted, and resume it.
  - {apiGroups: [batch], resources: [jobs], verbs: [list, watch, patch]}
  - {apiGroups: [jobset.x-k8s.io], resources: [jobsets], verbs: [list, watch, patch]}
  - apiGroups: [kubeflow.org]
    resources: [pytorchjobs, mpijobs, tfjobs, jaxjobs, xgboostjobs, paddlejobs]
    verbs: [list, watch, patch]
  - {apiGroups: [trainer.kubeflow.org], resources: [trainjobs], verbs: [list, watch, patch]}
  - {apiGroups: [leaderworkerset.x-k8s.io], resources: [leaderworkersets], verbs: [list, watch, patch]}
  - {apiGroups: [ray.io], resources: [rayclusters, rayjobs], verbs: [list, watch, patch]}
  {{- if has "volcano" .Values.schedulerNames }}
  - {apiGroups: [scheduling.volcano.sh], resources: [podgroups, podgroups/status], verbs: [patch]}
  {{- end }}
{{- /* The Lease is in a fixed place. The summary names every waiting job, so it stays in Berth's own namespace. */}}
{{- range $role, $place := dict
  "berth-leader" (dict "namespace" "kube-system" "group" "coordination.k8s.io" "resource" "leases" "name" "berth" "verbs" (list "get" "update"))
  "berth-summary" (dict "namespace" .Release.Namespace "group" "" "resource" "configmaps" "name" "berth-status, berth-handover" "verbs" (list "get" "patch"))
}}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: {{ $role }}
  namespace: {{ quote $place.namespace }}
  labels: {{- include "berth.labels" "scheduler" | nindent 4 }}
rules:
  - apiGroups: [{{ quote $place.group }}]
    resources: [{{ $place.resource }}]
    resourceNames: [{{ $place.name }}]
    verbs: {{ toJson $place.verbs }}
  # RBAC cannot limit a create by name.
  - {apiGroups: [{{ quote $place.group }}], resources: [{{ $place.resource }}], verbs: [create]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: {{ $role }}
  namespace: {{ quote $place.namespace }}
  labels: {{- include "berth.labels" "scheduler" | nindent 4 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: {{ $role }}}
subjects:
  - {{ include "berth.subject" (list $ "scheduler") }}
{{- end }}
