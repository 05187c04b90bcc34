{{- if .Values.monitoring.enabled }}
{{- include "berth.dropNulls" .Values.monitoring }}
{{- $own := include "berth.labels" "monitoring" | fromYaml }}
{{- $labels := merge (dict) $own (.Values.monitoring.labels | default dict) }}
apiVersion: v1
kind: ConfigMap
metadata:
  name: berth-grafana-dashboard
  namespace: {{ quote .Release.Namespace }}
  # Grafana's sidecar loads the ConfigMaps that have this label.
  labels: {{ merge (dict) $labels (dict "grafana_dashboard" "1") | toJson }}
data:
  berth.json: {{ .Files.Get "monitoring/grafana-dashboard.json" | toJson }}
{{- if .Capabilities.APIVersions.Has "monitoring.coreos.com/v1/PodMonitor" }}
---
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: berth
  namespace: {{ quote .Release.Namespace }}
  labels: {{ toJson $labels }}
spec:
  selector:
    matchLabels: {app.kubernetes.io/name: berth}
  podMetricsEndpoints:
    # The agent's `namespace` and `pod` labels name the pod that holds a GPU. Prometheus would put the agent's own there.
    - {port: http, honorLabels: true}
{{- end }}
{{- if .Capabilities.APIVersions.Has "monitoring.coreos.com/v1/PrometheusRule" }}
{{- $group := first (.Files.Get "monitoring/alerts.yaml" | fromYaml).groups }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: berth
  namespace: {{ quote .Release.Namespace }}
  labels: {{ toJson $labels }}
spec:
  groups:
    - name: {{ $group.name }}
      rules:
        {{- range $group.rules }}
        {{- if or $.Values.recorder.enabled (not (hasPrefix "BerthRecorder" .alert)) }}
        - {{ toJson . }}
        {{- end }}
        {{- end }}
{{- end }}
{{- end }}
