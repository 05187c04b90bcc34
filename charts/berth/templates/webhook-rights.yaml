{{ include "berth.account" (list $ "webhook") }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: berth-webhook
  labels: {{- include "berth.labels" "webhook" | nindent 4 }}
rules:
  - {apiGroups: [""], resources: [nodes], verbs: [list, watch]}
  - {apiGroups: [berth.dev], resources: [virtualclusters], verbs: [list, watch]}
  - {apiGroups: [berth.dev], resources: [maintenancewindows], verbs: [list]}
  - {apiGroups: [resource.k8s.io], resources: [resourceslices], verbs: [list, watch]}
  # To read a new pod's workload, and to tell which gangs an edit of a VirtualCluster would demote.
  - {apiGroups: [apps], resources: [replicasets, statefulsets], verbs: [get, list]}
  - {apiGroups: [batch], resources: [jobs], verbs: [get, list]}
  - {apiGroups: [jobset.x-k8s.io], resources: [jobsets], verbs: [get, list]}
  - {apiGroups: [kubeflow.org], resources: [pytorchjobs, mpijobs, tfjobs, jaxjobs, xgboostjobs, paddlejobs], verbs: [get, list]}
  - {apiGroups: [trainer.kubeflow.org], resources: [trainjobs], verbs: [get, list]}
  - {apiGroups: [grove.io], resources: [podcliquesets, podcliques, podcliquescalinggroups], verbs: [get, list]}
  - {apiGroups: [scheduler.grove.io], resources: [podgangs], verbs: [get, list]}
  - {apiGroups: [leaderworkerset.x-k8s.io], resources: [leaderworkersets], verbs: [get, list]}
  - {apiGroups: [ray.io], resources: [rayclusters], verbs: [get, list]}
  # To number KubeRay's TPU workers. The policy berth-webhook keeps its writes to its own ConfigMaps.
  - {apiGroups: [""], resources: [pods, services], verbs: [list]}
  - {apiGroups: [""], resources: [configmaps], verbs: [get, create, update]}
  # To tell tenants who leads, and to find its summary.
  - {apiGroups: [coordination.k8s.io], resources: [leases], resourceNames: [berth], verbs: [get]}
{{- if .Values.recorder.enabled }}
  # To write down the pods that end, for history.
  - {apiGroups: [""], resources: [pods], verbs: [watch]}
{{- end }}
{{- if not .Values.certManager.enabled }}
  # To have the API server trust its certificate.
  - apiGroups: [admissionregistration.k8s.io]
    resources: [mutatingwebhookconfigurations, validatingwebhookconfigurations]
    resourceNames: [berth]
    verbs: [get, patch]
  - {apiGroups: [apiregistration.k8s.io], resources: [apiservices], resourceNames: [v1alpha1.reports.berth.dev], verbs: [get, patch]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: {{- include "berth.metadata" (list $ "webhook") | nindent 2 }}
rules:
  - {apiGroups: [""], resources: [secrets], resourceNames: [berth-webhook], verbs: [get, patch]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: {{- include "berth.metadata" (list $ "webhook") | nindent 2 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: berth-webhook}
subjects:
  - {{ include "berth.subject" (list $ "webhook") }}
{{- end }}
