{{- with .Values.agent }}
{{- if .enabled }}
{{- include "berth.dropNulls" . }}
{{- if not (or .guardOnly .nodeSelector) }}
{{- fail "the agent takes the place of NVIDIA's device plugin; choose its nodes with agent.nodeSelector, or set agent.guardOnly" }}
{{- end }}
apiVersion: apps/v1
kind: DaemonSet
metadata: {{- include "berth.metadata" (list $ "agent") | nindent 2 }}
spec:
  updateStrategy: {rollingUpdate: {maxUnavailable: 10%}}
  selector:
    matchLabels: {{- include "berth.labels" "agent" | nindent 6 }}
  template:
    metadata: {{- include "berth.podMetadata" (list $ "agent") | nindent 6 }}
    spec:
      {{- include "berth.pod" (list $ "agent") | nindent 6 }}
      priorityClassName: system-node-critical
      {{- if not .guardOnly }}
      # The driver names only the processes in the caller's PID namespace.
      hostPID: true
      {{- end }}
      {{- if and .runtimeClassName (not .guardOnly) }}
      runtimeClassName: {{ quote .runtimeClassName }}
      {{- end }}
      containers:
        - {{ include "berth.container" (list $ "agent") | indent 10 | trim }}
            - {{ print "--memory-threshold=" .memoryThreshold | quote }}
            - --cgroup-root=/host/cgroup
            {{- if .guardOnly }}
            - --no-devices
            {{- else }}
            - {{ print "--kubelet-dir=" .kubeletDir | quote }}
            - --cdi-dir=/run/cdi
            - --toolkit-dir=/etc/cdi
            - --host-root=/host/root
            - --dcgm-mapping-dir=/var/lib/dcgm-exporter/job-mapping
            - {{ print "--containerd-config=" .containerdDir "/config.toml" | quote }}
            {{- end }}
            {{- range .extraArgs }}
            - {{ quote . }}
            {{- end }}
          ports: [{name: http, containerPort: 9090}]
          env:
            - {name: NODE_NAME, valueFrom: {fieldRef: {fieldPath: spec.nodeName}}}
          {{- if .guardOnly }}
          securityContext: {{- include "berth.unprivileged" $ | nindent 12 }}
          {{- else }}
            {{- if .driverLibraries }}
            # The image's own come first, because the host's directory may hold another C library.
            - {name: LD_LIBRARY_PATH, value: "/usr/local/lib:/usr/lib/x86_64-linux-gnu:/usr/lib/aarch64-linux-gnu:/host/driver"}
            {{- else if .runtimeClassName }}
            - {name: NVIDIA_VISIBLE_DEVICES, value: all}
            - {name: NVIDIA_DRIVER_CAPABILITIES, value: utility}
            {{- end }}
          # For the device files of every card.
          securityContext: {privileged: true, runAsUser: 0, readOnlyRootFilesystem: true}
          {{- end }}
      {{- $mounts := list (dict "name" "cgroup" "host" "/sys/fs/cgroup" "at" "/host/cgroup") }}
      {{- if not .guardOnly }}
      {{- $mounts = concat $mounts (list
        (dict "name" "registry" "host" (print .kubeletDir "/plugins_registry") "writes" true)
        (dict "name" "device-plugins" "host" (print .kubeletDir "/device-plugins"))
        (dict "name" "cdi" "host" "/run/cdi" "writes" true)
        (dict "name" "toolkit" "host" "/etc/cdi")
        (dict "name" "containerd" "host" .containerdDir)
        (dict "name" "dcgm" "host" "/var/lib/dcgm-exporter/job-mapping" "writes" true)
        (dict "name" "root" "host" "/" "at" "/host/root" "follows" true)
      ) }}
      {{- with .driverLibraries }}
      {{- $mounts = append $mounts (dict "name" "driver" "host" . "at" "/host/driver") }}
      {{- end }}
      {{- end }}
          volumeMounts:
            {{- range $mounts }}
            - name: {{ .name }}
              mountPath: {{ .at | default .host | quote }}
              readOnly: {{ not .writes }}
              {{- if .follows }}
              # The GPU Operator mounts its driver later, and again at each upgrade.
              mountPropagation: HostToContainer
              {{- end }}
            {{- end }}
      volumes:
        {{- range $mounts }}
        - {name: {{ .name }}, hostPath: {path: {{ quote .host }}, type: {{ if .at }}Directory{{ else }}DirectoryOrCreate{{ end }}}}
        {{- end }}
{{- end }}
{{- end }}
