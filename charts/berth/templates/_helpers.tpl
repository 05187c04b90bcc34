{{/* A cluster has one Berth, so no name depends on the release's. */}}

{{- define "berth.labels" -}}
app.kubernetes.io/name: berth
app.kubernetes.io/component: {{ . }}
{{- end }}

{{/* These take (list $ COMPONENT). */}}

{{- define "berth.metadata" -}}
{{- $component := index . 1 -}}
name: berth-{{ $component }}
namespace: {{ (first .).Release.Namespace | quote }}
labels: {{- include "berth.labels" $component | nindent 2 }}
{{- end }}

{{- define "berth.subject" -}}
{kind: ServiceAccount, name: berth-{{ index . 1 }}, namespace: {{ (first .).Release.Namespace | quote }}}
{{- end }}

{{/* An account, and the binding of the ClusterRole of the same name. */}}
{{- define "berth.account" -}}
{{- $component := index . 1 -}}
apiVersion: v1
kind: ServiceAccount
metadata: {{- include "berth.metadata" . | nindent 2 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: berth-{{ $component }}
  labels: {{- include "berth.labels" $component | nindent 4 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: berth-{{ $component }}}
subjects:
  - {{ include "berth.subject" . }}
{{- end }}

{{- define "berth.httpPort" -}}
{{ (get (first .).Values (index . 1)).httpPort | default 9090 }}
{{- end }}

{{- define "berth.podMetadata" -}}
labels: {{- include "berth.labels" (index . 1) | nindent 2 }}
annotations:
  prometheus.io/scrape: "true"
  prometheus.io/port: {{ include "berth.httpPort" . | quote }}
{{- end }}

{{/* A null takes back a value that an earlier run gave. Helm itself drops only those that have a default. */}}
{{- define "berth.dropNulls" -}}
{{- range $key, $value := . }}
  {{- if kindIs "invalid" $value }}{{ $_ := unset $ $key }}
  {{- else if kindIs "map" $value }}{{ include "berth.dropNulls" $value }}
  {{- end }}
{{- end }}
{{- end }}

{{- define "berth.pod" -}}
{{- $values := (first .).Values }}
{{- include "berth.dropNulls" $values }}
{{- $component := index . 1 }}
{{- $own := get $values $component -}}
serviceAccountName: berth-{{ $component }}
enableServiceLinks: false
nodeSelector: {{ merge (dict) ($own.nodeSelector | default dict) (dict "kubernetes.io/os" "linux") | toJson }}
tolerations: {{ toJson $own.tolerations }}
{{- with $values.imagePullSecrets }}
imagePullSecrets:
  {{- range . }}
  - name: {{ quote . }}
  {{- end }}
{{- end }}
{{- end }}

{{/* It ends with the list of arguments, so that a component can add its own. */}}
{{- define "berth.container" -}}
{{- $values := (first .).Values }}
{{- $component := index . 1 -}}
name: {{ $component }}
image: {{ required "no image of Berth is published; build one from the Dockerfile, and set `image`" $values.image | quote }}
imagePullPolicy: {{ $values.imagePullPolicy }}
resources: {{ toJson (get $values $component).resources }}
startupProbe: {httpGet: {path: /healthz, port: http}, periodSeconds: 2, failureThreshold: 60}
livenessProbe: {httpGet: {path: /healthz, port: http}, timeoutSeconds: 10, failureThreshold: 6}
readinessProbe: {httpGet: {path: /readyz, port: http}, timeoutSeconds: 5, periodSeconds: 5}
command: [berth, {{ $component }}]
args:
  - --http=:{{ include "berth.httpPort" . }}
  - --log-format={{ $values.logFormat }}
{{- end }}

{{/* These take $. */}}

{{/* Firewalls let every control plane reach 10250, the kubelet's port. On a host's network it is taken. */}}
{{- define "berth.apiPort" -}}
{{ .Values.webhook.apiPort | default (ternary 9443 10250 (or .Values.webhook.hostNetwork (ne .Values.webhook.url ""))) }}
{{- end }}

{{- define "berth.unprivileged" -}}
runAsNonRoot: true
runAsUser: 65532
runAsGroup: 65532
allowPrivilegeEscalation: false
readOnlyRootFilesystem: true
capabilities: {drop: [ALL]}
seccompProfile: {type: RuntimeDefault}
{{- end }}

{{/* The flags on which the scheduler and the webhook must agree. */}}
{{- define "berth.sharedArgs" -}}
{{- range .Values.schedulerNames }}
- --scheduler-name={{ . }}
{{- end }}
{{- with .Values.levels }}
- {{ print "--levels=" . | quote }}
{{- end }}
{{- with .Values.managedNodes }}
- {{ print "--node-selector=" . | quote }}
{{- end }}
{{- if and .Values.agent.enabled (not .Values.agent.guardOnly) }}
{{- $labels := list }}
{{- range $key, $value := .Values.agent.nodeSelector }}
{{- $labels = append $labels (print $key "=" $value) }}
{{- end }}
- {{ print "--agent-nodes=" (join "," $labels) | quote }}
{{- end }}
{{- if .Values.gkeGate }}
- --gke-gate
{{- end }}
{{- end }}

{{/* What the scheduler's and the webhook's Deployments share, down to the pod's spec. Takes (list $ COMPONENT). */}}
{{- define "berth.deployment" -}}
{{- $component := index . 1 }}
{{- $own := get (first .).Values $component -}}
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata: {{- include "berth.metadata" . | nindent 2 }}
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {{- include "berth.labels" $component | nindent 6 }}
---
apiVersion: apps/v1
kind: Deployment
metadata: {{- include "berth.metadata" . | nindent 2 }}
spec:
  replicas: {{ $own.replicas }}
  {{- if $own.hostNetwork }}
  # A new pod cannot start beside an old one that has its ports, and there may be no other node for it.
  strategy: {rollingUpdate: {maxUnavailable: 1, maxSurge: 0}}
  {{- else }}
  strategy: {rollingUpdate: {maxUnavailable: 0, maxSurge: 25%}}
  {{- end }}
  selector:
    matchLabels: {{- include "berth.labels" $component | nindent 6 }}
  template:
    metadata: {{- include "berth.podMetadata" . | nindent 6 }}
    spec:
      {{- include "berth.pod" . | nindent 6 }}
      priorityClassName: system-cluster-critical
      {{- if $own.hostNetwork }}
      hostNetwork: true
      dnsPolicy: ClusterFirstWithHostNet
      {{- end }}
      topologySpreadConstraints:
        - topologyKey: kubernetes.io/hostname
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {{- include "berth.labels" $component | nindent 14 }}
{{- end }}
