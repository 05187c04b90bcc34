{{- if .Values.recorder.enabled }}
{{- $secret := .Values.recorder.databaseSecret }}
apiVersion: apps/v1
kind: Deployment
metadata: {{- include "berth.metadata" (list $ "recorder") | nindent 2 }}
spec:
  replicas: 1
  # Its volume can be on one node at a time. The journal keeps what happens meanwhile.
  strategy: {type: Recreate}
  selector:
    matchLabels: {{- include "berth.labels" "recorder" | nindent 6 }}
  template:
    metadata: {{- include "berth.podMetadata" (list $ "recorder") | nindent 6 }}
    spec:
      {{- include "berth.pod" (list $ "recorder") | nindent 6 }}
      securityContext: {fsGroup: 65532, fsGroupChangePolicy: OnRootMismatch}
      containers:
        - {{ include "berth.container" (list $ "recorder") | indent 10 | trim }}
            - --namespace={{ .Release.Namespace }}
            - --listen=:8445
            - --url=https://berth-recorder.{{ .Release.Namespace }}.svc
            - --retention={{ .Values.recorder.retention }}
            {{- if not $secret }}
            - --database=/var/lib/berth/history.db
            {{- end }}
            {{- range .Values.recorder.extraArgs }}
            - {{ quote . }}
            {{- end }}
          {{- if $secret }}
          env:
            - name: BERTH_DATABASE
              valueFrom: {secretKeyRef: {name: {{ quote $secret }}, key: uri}}
          {{- end }}
          ports: [{name: https, containerPort: 8445}, {name: http, containerPort: 9090}]
          securityContext: {{- include "berth.unprivileged" . | nindent 12 }}
          volumeMounts:
            - {name: scratch, mountPath: /tmp}
            {{- if not $secret }}
            - {name: history, mountPath: /var/lib/berth}
            {{- end }}
      volumes:
        - {name: scratch, emptyDir: {}}
        {{- if not $secret }}
        - {name: history, persistentVolumeClaim: {claimName: berth-recorder}}
        {{- end }}
---
apiVersion: v1
kind: Service
metadata: {{- include "berth.metadata" (list $ "recorder") | nindent 2 }}
spec:
  selector: {{- include "berth.labels" "recorder" | nindent 4 }}
  ports: [{name: https, port: 443, targetPort: https}]
{{- if not $secret }}
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  {{- include "berth.metadata" (list $ "recorder") | nindent 2 }}
  # History outlasts the release, and a later installation takes it up.
  annotations: {helm.sh/resource-policy: keep, argocd.argoproj.io/sync-options: "Delete=false,Prune=false"}
spec:
  accessModes: [ReadWriteOnce]
  resources: {requests: {storage: {{ quote .Values.recorder.storage.size }}}}
  {{- with .Values.recorder.storage.className }}
  storageClassName: {{ quote . }}
  {{- end }}
{{- end }}
{{- end }}
