# The webhook's replicas serve it, and not the recorder: while it is unavailable, no namespace can finish deleting.
apiVersion: apiregistration.k8s.io/v1
kind: APIService
metadata:
  name: v1alpha1.reports.berth.dev
  labels: {{- include "berth.labels" "webhook" | nindent 4 }}
  {{- if .Values.certManager.enabled }}
  annotations: {cert-manager.io/inject-ca-from: {{ .Release.Namespace }}/berth-webhook}
  {{- end }}
spec:
  group: reports.berth.dev
  version: v1alpha1
  groupPriorityMinimum: 100
  versionPriority: 10
  service: {name: berth-webhook, namespace: {{ quote .Release.Namespace }}, port: {{ include "berth.apiPort" . }}}
---
apiVersion: v1
kind: Service
metadata: {{- include "berth.metadata" (list $ "webhook") | nindent 2 }}
spec:
  {{- with .Values.webhook.url }}
  # An APIService cannot have a URL.
  type: ExternalName
  externalName: {{ (urlParse .).hostname | quote }}
  {{- else }}
  selector: {{- include "berth.labels" "webhook" | nindent 4 }}
  ports:
    - {name: https, port: 443, targetPort: https}
    - {name: api, port: {{ include "berth.apiPort" . }}, targetPort: api}
  {{- end }}
---
# Whoever may view a namespace may read its reports.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: berth-view
  labels:
    {{- include "berth.labels" "webhook" | nindent 4 }}
    rbac.authorization.k8s.io/aggregate-to-view: "true"
rules:
  - {apiGroups: [reports.berth.dev], resources: [summaries, gangruns, deviceusages], verbs: [list]}
---
# To recognise the API server.
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: berth-webhook
  namespace: kube-system
  labels: {{- include "berth.labels" "webhook" | nindent 4 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: extension-apiserver-authentication-reader}
subjects:
  - {{ include "berth.subject" (list $ "webhook") }}
