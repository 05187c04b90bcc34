{{/* What the admission policies share. */}}

{{- define "berth.policyMetadata" -}}
name: berth-{{ . }}
labels: {{- include "berth.labels" "policies" | nindent 2 }}
{{- if hasPrefix "term-" . }}
annotations: {helm.sh/resource-policy: keep, argocd.argoproj.io/sync-options: Delete=false}
{{- end }}
{{- end }}

{{/* A binding, and the head of its policy. */}}
{{- define "berth.policy" -}}
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata: {{- include "berth.policyMetadata" . | nindent 2 }}
spec:
  policyName: berth-{{ . }}
  validationActions: [Deny]
  {{- if hasPrefix "term-" . }}
  paramRef: {namespace: kube-system, name: berth, parameterNotFoundAction: Allow}
  {{- else if and (hasPrefix "team-" .) (not (hasSuffix "-by-label" .)) }}
  paramRef: {selector: {}, parameterNotFoundAction: Allow}
  {{- end }}
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata: {{- include "berth.policyMetadata" . | nindent 2 }}
{{- end }}

{{- define "berth.isPinned" -}}
{{ . }}.spec.?affinity.?nodeAffinity.?requiredDuringSchedulingIgnoredDuringExecution.?nodeSelectorTerms.orValue([])
.exists(term, term.?matchExpressions.orValue([]).exists(each, each.key == 'berth.dev/pinned'))
{{- end }}

{{/* The annotations and labels that give a pod its team, its gang and its limits, in Berth's words and in others'. */}}
{{- define "berth.terms" -}}
{{- $terms := list "gpu-fraction" "gpu-memory" "pod-group-name" "applicationId" "pod-group.scheduling.sigs.k8s.io" }}
{{- range $prefix, $keys := dict
  "berth.dev" (list "virtual-cluster" "max-runtime" "capacity" "gang" "gang-size" "rank" "restart" "sku" "sku-count"
    "gpu-memory" "gpu-type" "gpu-link" "mixed-gpu-types" "require-topology" "prefer-topology")
  "kueue.x-k8s.io" (list "queue-name" "max-exec-time-seconds" "pod-group-name" "pod-group-total-count"
    "podset-required-topology" "podset-slice-required-topology" "podset-slice-size")
  "kai.scheduler" (list "queue" "preemptibility" "batch-min-member" "topology-required-placement")
  "scheduling.k8s.io" (list "group-name")
  "scheduling.x-k8s.io" (list "pod-group")
  "scheduling.volcano.sh" (list "queue-name" "group-name" "group-min-member")
  "volcano.sh" (list "queue-name" "network-topology-mode" "network-topology-highest-tier")
  "pod-group.scheduling.sigs.k8s.io" (list "name" "min-available")
  "gang.scheduling.koordinator.sh" (list "name" "min-available")
  "quota.scheduling.koordinator.sh" (list "name" "preemptible")
  "yunikorn.apache.org" (list "app-id" "queue" "task-group-name" "task-groups")
  "hivedscheduler.microsoft.com" (list "pod-scheduling-spec")
}}
  {{- range $keys }}{{ $terms = append $terms (print $prefix "/" .) }}{{ end }}
{{- end }}
{{- toJson $terms }}
{{- end }}

{{/* The terms that an update changes. */}}
{{- define "berth.reworded" -}}
{{ include "berth.terms" . }}.filter(key,
{{- ""}} object.metadata.?annotations[?key] != oldObject.metadata.?annotations[?key]
{{- ""}} || object.metadata.?labels[?key] != oldObject.metadata.?labels[?key])
{{- end }}

{{/* Whether the user may make such a request in every namespace, as an operator may and a tenant may not. */}}
{{- define "berth.mayEverywhere" -}}
authorizer.group(request.resource.group).resource(request.resource.resource).check('{{ . }}').allowed()
{{- end }}
