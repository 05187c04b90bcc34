{{- if .Values.recorder.enabled }}
{{ include "berth.account" (list $ "recorder") }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: berth-recorder
  labels: {{- include "berth.labels" "recorder" | nindent 4 }}
rules:
  - {apiGroups: [""], resources: [pods], verbs: [list, watch]}
---
# The recorder fills it in with its address, and the key with which the webhook calls it.
apiVersion: v1
kind: Secret
metadata: {{- include "berth.metadata" (list $ "recorder") | nindent 2 }}
{{- /* The webhook writes the journal, and the recorder empties it. */}}
{{- range $component, $secret := dict "recorder" "patch" "webhook" "get" }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: {{- include "berth.metadata" (list $ (print $component "-history")) | nindent 2 }}
rules:
  - {apiGroups: [""], resources: [secrets], resourceNames: [berth-recorder], verbs: [{{ $secret }}]}
  - {apiGroups: [""], resources: [configmaps], verbs: [get, list, delete]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: {{- include "berth.metadata" (list $ (print $component "-history")) | nindent 2 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: berth-{{ $component }}-history}
subjects:
  - {{ include "berth.subject" (list $ $component) }}
{{- end }}
{{- end }}
