{{- /*
These apply only in the namespaces that a VirtualCluster lists, and each is made twice. One selects the namespaces that the
scheduler has labelled, and depends on nothing else. The other covers a namespace until it is labelled: the API server evaluates
it once for every VirtualCluster, and skips it while it cannot list them.
*/}}
{{- $scheduler := printf "system:serviceaccount:%s:berth-scheduler" .Release.Namespace }}

{{- /* The extended resources, DRA drivers and taints of accelerators, and other schedulers' names for their parts. */}}
{{- $accelerator := "r'gpu|[/.]tpu|^tpu[./]|neuron|nvidia\\.com|^(amd\\.com|habana\\.ai|hivedscheduler\\.microsoft\\.com)/'" }}

{{- /* Takes (list $ BY_LABEL). It ends inside matchConstraints, so that a policy can add its rules. */}}
{{- define "berth.forTeams" -}}
{{- if not (last .) -}}
paramKind: {apiVersion: berth.dev/v1alpha1, kind: VirtualCluster}
# With Fail, every namespace would be blocked whenever the API server cannot list VirtualClusters.
{{ end -}}
failurePolicy: Ignore
matchConstraints:
  namespaceSelector:
    matchExpressions:
      - {key: kubernetes.io/metadata.name, operator: NotIn, values: [kube-system, {{ quote (first .).Release.Namespace }}]}
      - {key: scheduler.berth.dev/team, operator: {{ if last . }}Exists{{ else }}DoesNotExist{{ end }}}
{{- end }}

{{- define "berth.comesWithNode" -}}
('kubernetes.io/config.mirror' in {{ . }}.metadata.?annotations.orValue({})
{{- ""}} || {{ . }}.metadata.?ownerReferences.orValue([]).exists(owner, owner.kind in ['DaemonSet', 'Node']))
{{- end }}

{{- /* Whether Berth places the pod, and counts it as its team's work. Takes (list $ VARIABLE). */}}
{{- define "berth.isQueued" -}}
{{- $pod := index . 1 -}}
({{ include "berth.asksForBerth" (list (first .) (print $pod ".spec")) }}
{{- if (first .).Values.gkeGate }}
|| {{ $pod }}.spec.?schedulingGates.orValue([]).exists(gate, gate.name.startsWith('gke.io/topology-aware-auto-'))
|| {{ include "berth.isPinned" $pod }}
{{- end }}) && !{{ include "berth.comesWithNode" $pod }}
{{- end }}
{{- range $byLabel := list false true }}
{{- $suffix := ternary "-by-label" "" $byLabel }}
{{- $team := ternary "namespaceObject.metadata.labels['scheduler.berth.dev/team']" "params.metadata.name" $byLabel }}
{{- $inTeam := ternary "'true'" "request.namespace in params.spec.?namespaces.orValue([])" $byLabel }}
---
{{ include "berth.policy" (print "team-pods" $suffix) }}
spec:
  {{- include "berth.forTeams" (list $ $byLabel) | nindent 2 }}
    resourceRules:
      - {apiGroups: [""], apiVersions: [v1], operations: [CREATE, UPDATE], resources: [pods]}
  matchConditions:
    - name: in-this-team
      expression: {{ $inTeam }}
    - name: not-the-scheduler
      expression: request.userInfo.username != '{{ $scheduler }}'
  variables:
    - name: queued
      expression: >-
        {{- include "berth.isQueued" (list $ "object") | nindent 8 }}
    # A pod can leave the queue later, by losing GKE's gate or being adopted by a DaemonSet.
    - name: passesBerth
      expression: >-
        !variables.queued && (oldObject == null
        || {{ include "berth.isQueued" (list $ "oldObject") | indent 8 | trim }}
        || !has(object.spec.nodeName)
        && (object.spec.?tolerations != oldObject.spec.?tolerations || object.metadata.?annotations != oldObject.metadata.?annotations))
    - name: containers
      expression: object.spec.containers + object.spec.?initContainers.orValue([])
    - name: repels
      expression: object.spec.?affinity.?podAntiAffinity.?requiredDuringSchedulingIgnoredDuringExecution.orValue([])
    # An expression that costs too much fails, and a failure here would admit the pod.
    - name: oversized
      expression: >-
        size(variables.containers) > 500
        || variables.containers.map(each, size(each.?resources.?limits.orValue({})) + size(each.?ports.orValue([]))).sum() > 500
        || size(object.spec.?tolerations.orValue([])) > 500 || size(object.spec.?schedulingGates.orValue([])) > 500
        || size(variables.repels) > 500 || variables.repels.exists(term, size(term.?namespaces.orValue([])) > 100)
    - name: takesRoom
      expression: >-
        has(object.spec.resources) || variables.containers.exists(each, size(each.?resources.?requests.orValue({})) > 0
        || each.?ports.orValue([]).exists(port, has(port.hostPort)))
  validations:
    - expression: "!variables.oversized || oldObject != null && !variables.passesBerth"
      reason: Forbidden
      message: this pod is too large to be checked; it may have 500 each of containers, limits and ports, tolerations, gates and anti-affinity terms
    - expression: >-
        !variables.passesBerth || variables.oversized
        || !variables.containers.exists(each, each.?resources.?limits.orValue({}).exists(name,
        each.resources.limits[name] != '0' && name.matches({{ $accelerator }})))
        && !['gpu-fraction', 'gpu-memory'].exists(key, key in object.metadata.?annotations.orValue({}))
        && !object.metadata.?annotations.orValue({}).exists(key, key.startsWith('nvidia.com/container.'))
      reason: Forbidden
      messageExpression: >-
        'in virtual cluster ' + {{ $team }} + ', only Berth gives out accelerators, and not to a DaemonSet; '
        + 'set schedulerName: berth, or use a Job'
    # Berth would evict such a pod from a seat, but its controller could put it straight back.
    - expression: "!variables.passesBerth || !has(object.spec.nodeName) || 'system:nodes' in request.userInfo.groups || !variables.takesRoom"
      reason: Forbidden
      messageExpression: >-
        'in virtual cluster ' + {{ $team }} + ', a pod with requests or host ports cannot name its own node; '
        + 'remove spec.nodeName, and use a nodeSelector'
    - expression: >-
        !variables.passesBerth || variables.oversized || has(object.spec.nodeName) || !variables.takesRoom
        || !object.spec.?tolerations.orValue([]).exists(each, each.?effect.orValue('NoSchedule') == 'NoSchedule'
        && (!has(each.key) || each.key.matches({{ $accelerator }})))
      reason: Forbidden
      messageExpression: >-
        'in virtual cluster ' + {{ $team }} + ', only Berth gives out room on accelerator nodes; '
        + 'remove the toleration of their taint, or set schedulerName: berth'
    # It would keep other teams' pods off nodes that it is not on, and nobody could evict it for that.
    - expression: >-
        !variables.passesBerth || variables.oversized || variables.repels
        .all(term, !has(term.namespaceSelector) && term.?namespaces.orValue([]).all(name, name == request.namespace))
      reason: Forbidden
      messageExpression: >-
        'in virtual cluster ' + {{ $team }} + ', such a pod cannot repel the pods of other namespaces; '
        + 'remove namespaces and namespaceSelector from its podAntiAffinity'
    - expression: >-
        !{{ include "berth.comesWithNode" "object" }}
        || oldObject != null && {{ include "berth.comesWithNode" "oldObject" }}
        || 'system:nodes' in request.userInfo.groups || {{ include "berth.mayEverywhere" "create" }}
      reason: Forbidden
      message: only Kubernetes makes a DaemonSet's pod or a static one; remove that owner reference or annotation
    # A kubelet evicts any other pod to admit one of these.
    - expression: oldObject != null || object.spec.?priority.orValue(0) < 2000000000 || 'system:nodes' in request.userInfo.groups
      reason: Forbidden
      messageExpression: >-
        'in virtual cluster ' + {{ $team }} + ', a pod cannot have a system priority; name another PriorityClass'
---
# A pod does not say which devices its claims are for, so these are refused as another scheduler allocates or joins them.
{{ include "berth.policy" (print "team-claims" $suffix) }}
spec:
  {{- include "berth.forTeams" (list $ $byLabel) | nindent 2 }}
    resourceRules:
      - {apiGroups: [resource.k8s.io], apiVersions: ["*"], operations: [UPDATE], resources: [resourceclaims/status]}
  matchConditions:
    - name: in-this-team
      expression: {{ $inTeam }}
    - name: not-the-scheduler
      expression: request.userInfo.username != '{{ $scheduler }}'
  variables:
    - name: users
      expression: oldObject.?status.?reservedFor.orValue([]).map(user, user.uid)
  validations:
    - expression: >-
        !object.?status.?allocation.?devices.?results.orValue([]).exists(each, each.driver.matches({{ $accelerator }}))
        || oldObject.?status.?allocation.hasValue() && object.status.?reservedFor.orValue([]).all(user, user.uid in variables.users)
      reason: Forbidden
      messageExpression: >-
        'in virtual cluster ' + {{ $team }} + ', only Berth gives out accelerators; set schedulerName: berth'
---
{{ include "berth.policy" (print "team-workloads" $suffix) }}
spec:
  {{- include "berth.forTeams" (list $ $byLabel) | nindent 2 }}
    resourceRules:
      - apiGroups: [batch, jobset.x-k8s.io, kubeflow.org, trainer.kubeflow.org, ray.io, leaderworkerset.x-k8s.io]
        apiVersions: ["*"]
        operations: [UPDATE]
        resources:
          [jobs, jobsets, pytorchjobs, mpijobs, tfjobs, jaxjobs, xgboostjobs, paddlejobs, trainjobs, rayclusters, leaderworkersets]
      - apiGroups: [scheduling.volcano.sh, scheduling.x-k8s.io, scheduling.sigs.k8s.io, scheduling.run.ai]
        apiVersions: ["*"]
        operations: [UPDATE]
        resources: [podgroups]
  matchConditions:
    - name: in-this-team
      expression: {{ $inTeam }}
  variables:
    - name: status
      expression: dyn(oldObject).?status.orValue({})
    # Each kind has its own words for having pods at work.
    - name: running
      expression: >-
        ['ready', 'readyReplicas', 'readyWorkerReplicas', 'running'].exists(key, variables.status[?key].orValue(0) > 0)
        || ['replicatedJobsStatus', 'jobsStatus'].exists(key, variables.status[?key].orValue([]).exists(each, each.?ready.orValue(0) > 0))
        || variables.status.?conditions.orValue([]).exists(each, each.type in ['Running', 'HeadPodReady'] && each.status == 'True')
        || variables.status.?phase.orValue('') == 'Running'
        || size(variables.status.?resourcesStatus.?allocated.orValue({})) > 0
    - name: isGroup
      expression: request.resource.resource == 'podgroups'
    - name: reworded
      expression: >-
        {{ include "berth.reworded" $ }}
        + (variables.isGroup && dyn(object).?spec != dyn(oldObject).?spec ? ['spec'] : [])
  validations:
    # An operator keeps what it has made in step with its own workload, as when that is scaled.
    - expression: >-
        !variables.running || size(variables.reworded) == 0
        || (variables.isGroup || has(oldObject.metadata.ownerReferences)) && {{ include "berth.mayEverywhere" "update" }}
      reason: Forbidden
      messageExpression: >-
        variables.reworded.join(', ') + ' cannot change while its pods run; suspend the workload first, or create it again'
{{- end }}
