{{- if eq (int .Values.webhook.port) (int .Values.webhook.httpPort) }}
{{- fail "webhook.port and webhook.httpPort are the same; change one of them" }}
{{- end }}
{{ include "berth.deployment" (list $ "webhook") }}
      containers:
        - {{ include "berth.container" (list $ "webhook") | indent 10 | trim }}
            # Every address, because a pod may have only IPv6.
            - --host=
            - --port={{ .Values.webhook.port }}
            {{- if .Values.certManager.enabled }}
            - --cert-file=/tls/tls.crt
            - --key-file=/tls/tls.key
            {{- else }}
            - --cert-secret={{ .Release.Namespace }}/berth-webhook
            {{- end }}
            {{- include "berth.sharedArgs" . | replace "\n" (nindent 12 "") }}
            {{- range .Values.webhook.extraArgs }}
            - {{ quote . }}
            {{- end }}
          ports:
            - {name: https, containerPort: {{ .Values.webhook.port }}}
            - {name: http, containerPort: {{ .Values.webhook.httpPort }}}
          # It goes on answering until the Service has let go of it.
          lifecycle: {preStop: {sleep: {seconds: 5}}}
          securityContext: {{- include "berth.unprivileged" . | nindent 12 }}
      {{- if .Values.certManager.enabled }}
          volumeMounts: [{name: tls, mountPath: /tls, readOnly: true}]
      volumes: [{name: tls, secret: {secretName: berth-webhook-issued}}]
      {{- else }}
          volumeMounts: [{name: tls, mountPath: /tmp}]
      volumes: [{name: tls, emptyDir: {medium: Memory, sizeLimit: 1Mi}}]
      {{- end }}
---
apiVersion: v1
kind: Service
metadata: {{- include "berth.metadata" (list $ "webhook") | nindent 2 }}
spec:
  selector: {{- include "berth.labels" "webhook" | nindent 4 }}
  ports: [{name: https, port: 443, targetPort: https}]
