{{ include "berth.deployment" (list $ "scheduler") }}
      containers:
        - {{ include "berth.container" (list $ "scheduler") | indent 10 | trim }}
            - --namespace={{ .Release.Namespace }}
            {{- include "berth.sharedArgs" . | replace "\n" (nindent 12 "") }}
            {{- range .Values.scheduler.extraArgs }}
            - {{ quote . }}
            {{- end }}
          ports: [{name: http, containerPort: 9090}]
          securityContext: {{- include "berth.unprivileged" . | nindent 12 }}
---
# GKE admits pods of the system's priority classes only to a namespace that has a quota for them.
apiVersion: v1
kind: ResourceQuota
metadata:
  name: berth-critical-pods
  namespace: {{ quote .Release.Namespace }}
  labels: {{- include "berth.labels" "scheduler" | nindent 4 }}
spec:
  hard: {pods: 1M}
  scopeSelector:
    matchExpressions:
      - {scopeName: PriorityClass, operator: In, values: [system-cluster-critical, system-node-critical]}
