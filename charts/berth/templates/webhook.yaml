{{- if lt (list (int .Values.webhook.port) (include "berth.apiPort" . | int) (int .Values.webhook.httpPort) | uniq | len) 3 }}
{{- fail "two of webhook.port, webhook.apiPort and webhook.httpPort are the same; change one of them" }}
{{- end }}
{{ include "berth.deployment" (list $ "webhook") }}
      containers:
        - {{ include "berth.container" (list $ "webhook") | indent 10 | trim }}
            # Every address, because a pod may have only IPv6.
            - --host=
            - --port={{ .Values.webhook.port }}
            - --api-port={{ include "berth.apiPort" . }}
            {{- if .Values.recorder.enabled }}
            - --recorder-namespace={{ .Release.Namespace }}
            {{- end }}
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
            - {name: api, containerPort: {{ include "berth.apiPort" . }}}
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
