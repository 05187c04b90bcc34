{{- if .Values.agent.enabled }}
{{ include "berth.account" (list $ "agent") }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: berth-agent
  labels: {{- include "berth.labels" "agent" | nindent 4 }}
rules:
  - {apiGroups: [""], resources: [nodes], verbs: [list, watch]}
  - {apiGroups: [""], resources: [nodes/status], verbs: [patch]}
  - {apiGroups: [resource.k8s.io], resources: [resourceslices], verbs: [list, watch, delete]}
  - {apiGroups: [""], resources: [events], verbs: [create]}
  {{- if not .Values.agent.guardOnly }}
  - {apiGroups: [resource.k8s.io], resources: [resourceslices], verbs: [create, update]}
  - {apiGroups: [resource.k8s.io], resources: [resourceclaims], verbs: [get]}
  - {apiGroups: [policy], resources: [poddisruptionbudgets], verbs: [list]}
  {{- end }}
  {{- if or (not .Values.agent.guardOnly) (ne .Values.agent.memoryThreshold "off") }}
  - {apiGroups: [""], resources: [pods], verbs: [get, list, watch, delete]}
  - {apiGroups: [""], resources: [pods/status], verbs: [patch]}
  - {apiGroups: [batch], resources: [jobs], verbs: [get]}
  {{- end }}
{{- end }}
