{{- $account := printf "system:serviceaccount:%s:berth" .Release.Namespace }}
{{- $ours := prepend .Values.schedulerNames "berth" | uniq | toJson }}

{{- /* The annotations that only the scheduler writes. The webhook adds one more, sku-applied. */}}
{{- $written := list }}
{{- range list "placed-as" "deleted-in-term" "run" "standing-since" "evicted" "maintenance-at" }}
  {{- $written = append $written (print "scheduler.berth.dev/" .) }}
{{- end }}
{{- range list "gpus" "gpus-chosen-by" "standing" "domains" "weakest-link" "term" "placed" "ignored" "requeued-for" }}
  {{- $written = append $written (print "berth.dev/" .) }}
{{- end }}

{{- /* The marks for which the scheduler resumes a workload. */}}
{{- $marks := list "berth.dev/requeued-for" "scheduler.berth.dev/waits-for-quota" "scheduler.berth.dev/resume-with" }}

{{- /* The webhook names a pod's claim after a UUID. */}}
{{- $claimName := "'^berth-[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}$'" }}
{{- $finalizer := "'resource.kubernetes.io/delete-protection'" }}

{{- define "berth.changesUser" -}}
dyn(object).{{ . }}.?annotations[?'berth.dev/user'].orValue('') != dyn(oldObject).{{ . }}.?annotations[?'berth.dev/user'].orValue('')
{{- end }}

{{- define "berth.isPreempted" -}}
{{ . }}.?status.?conditions.orValue([]).exists(each, each.?reason.orValue('') == 'PreemptionByScheduler' && each.status == 'True')
{{- end }}
---
{{ include "berth.policy" "pods" }}
spec:
  matchConstraints:
    resourceRules:
      - {apiGroups: [""], apiVersions: [v1], operations: [CREATE, UPDATE], resources: [pods, pods/status]}
  matchConditions:
    - name: not-the-scheduler
      expression: request.userInfo.username != '{{ $account }}-scheduler'
    # Most of a cluster's writes are to a pod's status, and stop here.
    - name: new-or-changed
      expression: >-
        oldObject == null || has(oldObject.spec.schedulingGates)
        || object.metadata.?annotations != oldObject.metadata.?annotations
        || object.metadata.?labels != oldObject.metadata.?labels
        || {{ include "berth.isPreempted" "object" }}
  variables:
    - name: now
      expression: object.metadata.?annotations.orValue({})
    - name: before
      expression: "oldObject == null ? {} : oldObject.metadata.?annotations.orValue({})"
    - name: ours
      expression: object.spec.?schedulerName.orValue('') in {{ $ours }}
    - name: forged
      expression: >-
        {{ toJson $written }}.filter(key, variables.now[?key] != variables.before[?key])
        + (oldObject == null && variables.ours ? [] : ['berth.dev/sku-applied'])
        .filter(key, variables.now[?key] != variables.before[?key])
    - name: placed
      expression: oldObject != null && (variables.ours && has(oldObject.spec.nodeName) || 'berth.dev/term' in variables.before)
    - name: reworded
      expression: >-
        {{ include "berth.reworded" . }}
  validations:
    - expression: size(variables.forged) == 0
      reason: Forbidden
      messageExpression: >-
        'only Berth writes ' + variables.forged.join(', ') + (oldObject == null
        ? '; if this is a copy of a pod, remove those annotations and spec.nodeName' : '; leave that as it is')
    # Volcano's and KAI's controllers name a pod's group after it is created, which may be after it is placed.
    - expression: >-
        !variables.placed || size(variables.reworded) == 0
        || variables.reworded.all(key, key in ['scheduling.k8s.io/group-name', 'pod-group-name'] && !(key in variables.before))
        && {{ include "berth.mayEverywhere" "patch" }}
      reason: Forbidden
      messageExpression: >-
        variables.reworded.join(', ') + ' cannot change once Berth has placed the pod; create the pod again'
    # kube-scheduler marks a victim before it deletes it, and gives up if it cannot.
    - expression: >-
        variables.before[?'berth.dev/standing'].orValue('') != 'guaranteed'
        || !{{ include "berth.isPreempted" "object" }}
        || {{ include "berth.isPreempted" "oldObject" }}
      reason: Forbidden
      message: this pod is guaranteed by its virtual cluster, so no other scheduler may preempt it
    # A kubelet reports its static pods with their node.
    - expression: >-
        oldObject != null || !variables.ours || !has(object.spec.nodeName) || 'system:nodes' in request.userInfo.groups
      reason: Forbidden
      message: a pod for Berth cannot name its own node; remove spec.nodeName, and use a nodeSelector
    - expression: >-
        !({{ include "berth.isPinned" "object" | nindent 8 | trim }})
        || oldObject != null && {{ include "berth.isPinned" "oldObject" | nindent 8 | trim }}
      reason: Forbidden
      message: only Berth pins a pod; remove berth.dev/pinned and the node's name from its node affinity
    # The webhook gives this entry a new name, whatever it was, and the scheduler writes no claim that is another pod's.
    - expression: >-
        oldObject != null || object.spec.?resourceClaims.orValue([]).all(each,
        !each.?resourceClaimName.orValue('').matches({{ $claimName }})
        || each.name == 'berth-gpus' && variables.ours && !has(object.spec.nodeName))
      reason: Forbidden
      message: a claim that Berth made is for one pod; remove it from spec.resourceClaims, and ask for nvidia.com/gpu
---
# A Binding's annotations land on its pod.
{{ include "berth.policy" "bindings" }}
spec:
  matchConstraints:
    resourceRules:
      - {apiGroups: [""], apiVersions: [v1], operations: [CREATE], resources: [pods/binding, bindings]}
  matchConditions:
    - name: not-the-scheduler
      expression: request.userInfo.username != '{{ $account }}-scheduler'
  validations:
    - expression: >-
        !object.metadata.?annotations.orValue({}).exists(key, key.startsWith('berth.dev/') || key.startsWith('scheduler.berth.dev/'))
      reason: Forbidden
      message: only Berth writes berth.dev/ annotations as it binds a pod; remove them from the Binding
---
{{ include "berth.policy" "workloads" }}
spec:
  matchConstraints:
    resourceRules:
      - apiGroups: [batch, jobset.x-k8s.io, kubeflow.org, trainer.kubeflow.org, ray.io, leaderworkerset.x-k8s.io]
        apiVersions: ["*"]
        operations: [CREATE, UPDATE]
        resources:
          [jobs, jobsets, pytorchjobs, mpijobs, tfjobs, jaxjobs, xgboostjobs, paddlejobs, trainjobs, rayclusters, rayjobs,
          leaderworkersets]
  matchConditions:
    - name: marked
      expression: >-
        {{ toJson $marks }}.exists(key, key in object.metadata.?annotations.orValue({}))
    - name: not-the-scheduler
      expression: request.userInfo.username != '{{ $account }}-scheduler'
  variables:
    - name: forged
      expression: >-
        {{ toJson $marks }}.filter(key, key in object.metadata.annotations
        && (oldObject == null || object.metadata.?annotations[?key] != oldObject.metadata.?annotations[?key]))
  validations:
    - expression: size(variables.forged) == 0
      reason: Forbidden
      messageExpression: "'only Berth writes ' + variables.forged[0] + '; remove that annotation'"
---
# The webhook undoes most such edits of a workload before they come here. It sees no edit of a pod, and it may be down.
{{ include "berth.policy" "users" }}
spec:
  matchConstraints:
    resourceRules:
      - {apiGroups: [""], apiVersions: [v1], operations: [UPDATE], resources: [pods]}
      - apiGroups: [apps, batch, jobset.x-k8s.io, kubeflow.org, trainer.kubeflow.org, ray.io, leaderworkerset.x-k8s.io]
        apiVersions: ["*"]
        operations: [UPDATE]
        resources:
          [deployments, replicasets, statefulsets, cronjobs, jobs, jobsets, pytorchjobs, mpijobs, tfjobs, jaxjobs, xgboostjobs,
          paddlejobs, trainjobs, rayclusters, rayjobs, rayservices, leaderworkersets]
  matchConditions:
    - name: with-another-user
      expression: >-
        {{ include "berth.changesUser" "metadata" }}
        || request.resource.resource == 'cronjobs' && {{ include "berth.changesUser" "spec.jobTemplate.?metadata" }}
  validations:
    # A controller copies its workload's annotations to what it has made.
    - expression: {{ include "berth.mayEverywhere" "update" }}
      reason: Forbidden
      message: berth.dev/user says who created this, and cannot change once it exists; leave that annotation as it is
---
{{ include "berth.policy" "claims" }}
spec:
  matchConstraints:
    resourceRules:
      - apiGroups: [resource.k8s.io]
        apiVersions: ["*"]
        operations: [CREATE, UPDATE, DELETE]
        resources: [resourceclaims, resourceclaims/status]
  matchConditions:
    - name: not-the-scheduler
      expression: request.userInfo.username != '{{ $account }}-scheduler'
  variables:
    - name: ours
      expression: >-
        (oldObject == null ? object : oldObject).metadata.name.matches({{ $claimName }})
    - name: status
      expression: request.?subResource.orValue('') == 'status'
    # The controllers that clear up after a pod or a namespace, and administrators.
    - name: trusted
      expression: >-
        request.userInfo.username == 'system:kube-controller-manager'
        || 'system:serviceaccounts:kube-system' in request.userInfo.groups
        || authorizer.group('resource.k8s.io').resource('resourceclaims').subresource('status').check('update').allowed()
  validations:
    - expression: "!variables.ours || variables.status || oldObject != null && variables.trusted"
      reason: Forbidden
      message: only Berth writes this claim, and it goes with its pod; delete the pod instead
    - expression: >-
        !variables.ours || !variables.status || object.?status.?reservedFor.orValue([])
        .all(user, oldObject.?status.?reservedFor.orValue([]).exists(known, known.uid == user.uid))
      reason: Forbidden
      message: a claim that Berth made is for one pod, and no other can join it
    - expression: >-
        !variables.status || oldObject.?status.?allocation.hasValue()
        || object.?status.?allocation.?devices.?results.orValue([]).all(each, each.driver != 'gpu.berth.dev')
      reason: Forbidden
      message: "only Berth allocates the devices of gpu.berth.dev; ask for nvidia.com/gpu, with schedulerName: berth"
    # Whatever its driver: once the claim had gone, its devices would seem free while a pod still used them.
    - expression: >-
        oldObject == null || object == null || size(oldObject.?status.?reservedFor.orValue([])) == 0
        || [object, oldObject].map(each, {{ $finalizer }} in each.metadata.?finalizers.orValue([])) != [false, true]
        || variables.trusted
      reason: Forbidden
      message: a pod is using this claim's devices, so its finalizer must stay; delete the pod instead
---
{{ include "berth.policy" "agent" }}
spec:
  matchConstraints:
    resourceRules:
      - {apiGroups: [resource.k8s.io], apiVersions: ["*"], operations: [CREATE, UPDATE, DELETE], resources: [resourceslices]}
      - {apiGroups: [""], apiVersions: [v1], operations: [UPDATE], resources: [nodes/status]}
      - {apiGroups: [""], apiVersions: [v1], operations: [DELETE], resources: [pods]}
      - {apiGroups: [""], apiVersions: [v1], operations: [UPDATE], resources: [pods/status]}
      - {apiGroups: [""], apiVersions: [v1], operations: [CREATE], resources: [pods/eviction]}
  matchConditions:
    - name: the-agent
      expression: request.userInfo.username == '{{ $account }}-agent'
  variables:
    - name: node
      expression: request.userInfo.?extra[?'authentication.kubernetes.io/node-name'].orValue([''])[0]
    - name: versions
      expression: "[dyn(object), dyn(oldObject)].filter(each, each != null)"
  validations:
    - expression: variables.node != ''
      reason: Forbidden
      message: the agent's token names no node; use its pod's token, or one that is bound to its Node
    - expression: >-
        request.resource.resource != 'resourceslices' || variables.versions.all(each,
        each.spec.?nodeName.orValue('') == variables.node && each.spec.driver == 'gpu.berth.dev')
        && (oldObject != null || object.metadata.name == variables.node + '-gpus' && dyn(object).spec.pool.name == variables.node)
      reason: Forbidden
      message: an agent may write only its own node's slice of gpu.berth.dev
    - expression: >-
        request.resource.resource != 'nodes' || object.metadata.name == variables.node
        && object.metadata.?labels == oldObject.metadata.?labels
        && object.metadata.?annotations == oldObject.metadata.?annotations
      reason: Forbidden
      message: an agent may write only its own node's status
    # An Eviction does not say where its pod is, so the agent marks a pod and deletes it instead.
    - expression: >-
        request.resource.resource != 'pods' || oldObject != null && dyn(oldObject).spec.?nodeName.orValue('') == variables.node
      reason: Forbidden
      message: an agent may end only the pods on its own node, and only by deleting them
---
# RBAC cannot limit a right to some annotations.
{{ include "berth.policy" "nodes" }}
spec:
  matchConstraints:
    resourceRules:
      - {apiGroups: [""], apiVersions: [v1], operations: [UPDATE], resources: [nodes]}
  matchConditions:
    - name: the-scheduler
      expression: request.userInfo.username == '{{ $account }}-scheduler'
  validations:
    - expression: >-
        object.spec == oldObject.spec
        {{- range list "labels" "finalizers" "ownerReferences" }}
        && object.metadata.?{{ . }} == oldObject.metadata.?{{ . }}
        {{- end }}
        && [object, oldObject].all(side, side.metadata.?annotations.orValue({}).all(key,
        object.metadata.?annotations[?key] == oldObject.metadata.?annotations[?key] || key in
        ['cluster-autoscaler.kubernetes.io/scale-down-disabled', 'karpenter.sh/do-not-disrupt', 'scheduler.berth.dev/protected-by',
        'scheduler.berth.dev/quarantined-until', 'scheduler.berth.dev/suspect-until']))
      reason: Forbidden
      message: the scheduler may change only a node's protection from scale-down, and its own marks
---
{{ include "berth.policy" "namespaces" }}
spec:
  matchConstraints:
    resourceRules:
      - {apiGroups: [""], apiVersions: [v1], operations: [UPDATE], resources: [namespaces]}
  matchConditions:
    - name: the-scheduler
      expression: request.userInfo.username == '{{ $account }}-scheduler'
  validations:
    - expression: >-
        [object, oldObject].all(side, side.metadata.?labels.orValue({}).all(key,
        object.metadata.?labels[?key] == oldObject.metadata.?labels[?key] || key == 'scheduler.berth.dev/team'))
        {{- range list "annotations" "finalizers" "ownerReferences" }}
        && object.metadata.?{{ . }} == oldObject.metadata.?{{ . }}
        {{- end }}
      reason: Forbidden
      message: the scheduler may change only a namespace's label scheduler.berth.dev/team
---
# RBAC cannot limit a right to the names that start alike.
{{ include "berth.policy" "webhook" }}
spec:
  matchConstraints:
    resourceRules:
      - {apiGroups: [""], apiVersions: [v1], operations: [CREATE, UPDATE], resources: [configmaps]}
  matchConditions:
    - name: the-webhook
      expression: request.userInfo.username == '{{ $account }}-webhook'
  validations:
    - expression: >-
        object.metadata.name.startsWith('berth-tpu-ids-')
        || object.metadata.name.startsWith('berth-journal-') && request.namespace == '{{ .Release.Namespace }}'
      reason: Forbidden
      message: the webhook may write only the ConfigMaps named berth-tpu-ids-*, and history's journal
---
# This one outlasts the release. Once it is deleted, the API server stops watching Leases until it restarts, and would hold
# a later installation to the last term that it saw. The name lets that installation be in another namespace.
{{ include "berth.policy" (print "term-" .Release.Namespace) }}
spec:
  paramKind: {apiVersion: coordination.k8s.io/v1, kind: Lease}
  matchConstraints:
    resourceRules:
      - {apiGroups: [""], apiVersions: [v1], operations: [CREATE], resources: [pods/binding, bindings, pods/eviction]}
      - {apiGroups: [""], apiVersions: [v1], operations: [UPDATE, DELETE], resources: [pods, pods/status]}
      - {apiGroups: [berth.dev], apiVersions: ["*"], operations: [UPDATE], resources: [virtualclusters/status]}
      - {apiGroups: [resource.k8s.io], apiVersions: ["*"], operations: [CREATE, UPDATE], resources: [resourceclaims, resourceclaims/status]}
      - apiGroups: [batch, jobset.x-k8s.io, kubeflow.org, trainer.kubeflow.org, ray.io, leaderworkerset.x-k8s.io]
        apiVersions: ["*"]
        operations: [UPDATE]
        resources: ["*"]
  matchConditions:
    - name: the-scheduler
      expression: request.userInfo.username == '{{ $account }}-scheduler'
  variables:
    - name: term
      expression: params.spec.?leaseTransitions.orValue(0)
    - name: manager
      expression: dyn(request).?options.?fieldManager.orValue('')
    - name: binds
      expression: >-
        request.kind.kind == 'Binding' || request.kind.kind == 'Pod' && request.operation == 'UPDATE'
        && size(dyn(object).spec.?schedulingGates.orValue([])) < size(dyn(oldObject).spec.?schedulingGates.orValue([]))
  validations:
    - expression: >-
        !variables.binds || int(object.metadata.?annotations[?'berth.dev/term'].orValue('-1')) >= variables.term
      reason: Forbidden
      message: this scheduler's term is over, and another leads
    # Any other write has the term in its field manager's name.
    - expression: "!variables.manager.startsWith('berth-term-') || int(variables.manager.substring(11)) >= variables.term"
      reason: Forbidden
      message: this scheduler's term is over, and another leads
    # A deletion has no field manager, so the scheduler writes its term on the pod first.
    - expression: >-
        request.operation != 'DELETE' || int(oldObject.metadata.?annotations[?'scheduler.berth.dev/deleted-in-term']
        .orValue(string(variables.term))) >= variables.term
      reason: Forbidden
      message: this scheduler's term is over, and another leads
