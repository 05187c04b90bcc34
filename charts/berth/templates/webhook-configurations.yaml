{{- /* The API server works out selectors and match conditions itself, so an outage blocks only what they match. */}}

{{- define "berth.configuration" -}}
name: berth
labels: {{- include "berth.labels" "webhook" | nindent 2 }}
annotations:
  # Or AKS would rewrite each namespaceSelector and become its owner, and the next server-side apply would conflict.
  admissions.enforcer/disabled: "true"
  {{- if .Values.certManager.enabled }}
  cert-manager.io/inject-ca-from: {{ .Release.Namespace }}/berth-webhook
  {{- end }}
{{- end }}

{{- /* Takes (list $ PATH FAILURE_POLICY). It ends with the namespaces' list of requirements, so that a webhook can add one. */}}
{{- define "berth.call" -}}
{{- $top := first . -}}
admissionReviewVersions: [v1]
failurePolicy: {{ last . }}
clientConfig:
  {{- with $top.Values.webhook.url }}
  url: {{ print (trimSuffix "/" .) (index $ 1) | quote }}
  {{- else }}
  service: {name: berth-webhook, namespace: {{ quote $top.Release.Namespace }}, path: {{ index . 1 }}}
  {{- end }}
namespaceSelector:
  matchExpressions:
    - {key: kubernetes.io/metadata.name, operator: NotIn, values: [kube-system, {{ quote $top.Release.Namespace }}]}
    - {key: kubernetes.azure.com/managedby, operator: NotIn, values: [aks]}
{{- end }}

{{- /* It ends with the list of match conditions, so that a webhook can add one. */}}
{{- define "berth.kubeflowJobFails" -}}
rules:
  - apiGroups: [kubeflow.org]
    apiVersions: ["*"]
    resources: [pytorchjobs/status, mpijobs/status, tfjobs/status, jaxjobs/status, xgboostjobs/status, paddlejobs/status]
    operations: [UPDATE]
sideEffects: None
matchConditions:
  - name: newly-failed
    expression: >-
      [oldObject, object].map(each, each.?status.?conditions.orValue([]).exists(c, c.type == 'Failed' && c.status == 'True'))
      == [false, true]
{{- end }}
apiVersion: admissionregistration.k8s.io/v1
kind: MutatingWebhookConfiguration
metadata: {{- include "berth.configuration" . | nindent 2 }}
webhooks:
  {{- if .Values.webhook.namespaceOptIn }}
  # First, so that the next one finds a pod that asks for Berth.
  - name: opt-in.berth.dev
    {{- include "berth.call" (list $ "/adopt" "Fail") | nindent 4 }}
        - {key: berth.dev/enabled, operator: In, values: ["true"]}
    rules: [{apiGroups: [""], apiVersions: [v1], resources: [pods], operations: [CREATE]}]
    sideEffects: None
    matchConditions:
      - name: for-the-default-scheduler
        expression: object.spec.?schedulerName.orValue('default-scheduler') == 'default-scheduler'
      # A mirror pod always has its node.
      - name: not-tied-to-a-node
        expression: >-
          object.spec.?nodeName.orValue('') == ''
          && !object.metadata.?ownerReferences.orValue([]).exists(owner, owner.kind == 'DaemonSet')
      - name: not-behind-gkes-gate
        expression: >-
          !object.spec.?schedulingGates.orValue([]).exists(gate, gate.name.startsWith('gke.io/topology-aware-auto-'))
  {{- end }}
  - name: pods.berth.dev
    {{- include "berth.call" (list $ "/mutate" "Fail") | nindent 4 }}
    rules: [{apiGroups: [""], apiVersions: [v1], resources: [pods], operations: [CREATE]}]
    # A review may reserve a TPU worker ID.
    sideEffects: NoneOnDryRun
    matchConditions:
      - name: for-berth-or-ray-on-tpus
        expression: >-
          {{ include "berth.asksForBerth" (list $ "object.spec") }}
          || ['ray.io/cluster', 'ray.io/group'].all(key, key in object.metadata.?labels.orValue({}))
          && {{ include "berth.hasTpus" (list $ "object.spec") }}
  - name: pod-failure-policy.berth.dev
    {{- include "berth.call" (list $ "/mutate-job" "Ignore") | nindent 4 }}
    rules: [{apiGroups: [batch], apiVersions: [v1], resources: [jobs], operations: [CREATE, UPDATE]}]
    sideEffects: None
    matchConditions:
      - name: asks-for-berth
        expression: >-
          {{ include "berth.asksForBerth" (list $ "object.spec.template.spec") }}
      # These fields are immutable, so a manifest that is applied again must get the same changes.
      - name: new-or-applied-again
        expression: >-
          oldObject == null || object.spec.?podFailurePolicy != oldObject.spec.?podFailurePolicy
          || object.spec.template.spec.?restartPolicy != oldObject.spec.template.spec.?restartPolicy
  - name: pod-status.berth.dev
    {{- include "berth.call" (list $ "/mutate-pod-status" "Ignore") | nindent 4 }}
    rules: [{apiGroups: [""], apiVersions: [v1], resources: [pods/status], operations: [UPDATE]}]
    sideEffects: None
    # A kubelet writes its pods' statuses one at a time, so a slow answer holds up the others.
    timeoutSeconds: 2
    matchConditions:
      - name: succeeds-after-it-was-told-to-stop
        expression: >-
          object.status.?phase.orValue('') == 'Succeeded' && oldObject.status.?phase.orValue('') != 'Succeeded'
          && (has(object.metadata.deletionTimestamp) || 'berth.dev/requeued-for' in object.metadata.?annotations.orValue({}))
          && object.spec.?restartPolicy.orValue('Always') != 'Always'
          && {{ include "berth.asksForBerth" (list $ "object.spec") }}
  # The operator never takes this verdict back, so during an outage it must wait if the job is known to be Berth's.
  - name: kubeflow-status.berth.dev
    {{- include "berth.call" (list $ "/mutate-status" "Fail") | nindent 4 }}
    {{- include "berth.kubeflowJobFails" . | nindent 4 }}
      - name: asks-for-berth
        expression: >-
          object.?spec.orValue({}).exists(field, field.endsWith('ReplicaSpecs') && object.spec[field].exists(role,
          {{ include "berth.asksForBerth" (list $ "object.spec[field][role].?template.?spec") }}))
  {{- if .Values.webhook.namespaceOptIn }}
  - name: opted-in-kubeflow-status.berth.dev
    {{- include "berth.call" (list $ "/mutate-status" "Fail") | nindent 4 }}
        - {key: berth.dev/enabled, operator: In, values: ["true"]}
    {{- include "berth.kubeflowJobFails" . | nindent 4 }}
  {{- end }}
  # An operator's own flag can also name the scheduler, which then shows only on the pods.
  - name: other-kubeflow-status.berth.dev
    {{- include "berth.call" (list $ "/mutate-status" "Ignore") | nindent 4 }}
    {{- include "berth.kubeflowJobFails" . | nindent 4 }}
  - name: user.berth.dev
    {{- include "berth.call" (list $ "/record-user" "Ignore") | nindent 4 }}
    rules:
      {{- range $group, $resources := dict
        "apps" "deployments, replicasets, statefulsets"
        "batch" "cronjobs, jobs"
        "jobset.x-k8s.io" "jobsets"
        "kubeflow.org" "pytorchjobs, mpijobs, tfjobs, jaxjobs, xgboostjobs, paddlejobs"
        "leaderworkerset.x-k8s.io" "leaderworkersets"
        "ray.io" "rayclusters, rayjobs, rayservices"
        "trainer.kubeflow.org" "trainjobs"
      }}
      - {apiGroups: [{{ $group }}], apiVersions: ["*"], resources: [{{ $resources }}], operations: [CREATE, UPDATE]}
      {{- end }}
    sideEffects: None
    timeoutSeconds: 2
    matchConditions:
      - name: not-by-a-controller
        expression: "!has(object.metadata.ownerReferences) || !request.userInfo.username.startsWith('system:')"
      - name: new-or-with-another-user
        expression: >-
          oldObject == null
          || object.metadata.?annotations[?'berth.dev/user'] != oldObject.metadata.?annotations[?'berth.dev/user']
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingWebhookConfiguration
metadata: {{- include "berth.configuration" . | nindent 2 }}
webhooks:
  - name: jobs.berth.dev
    {{- include "berth.call" (list $ "/validate" "Fail") | nindent 4 }}
    rules: [{apiGroups: [batch], apiVersions: [v1], resources: [jobs], operations: [CREATE, UPDATE]}]
    sideEffects: None
    matchConditions:
      - name: asks-for-berth
        expression: >-
          {{ include "berth.asksForBerth" (list $ "object.spec.template.spec") }}
      - name: new-or-reannotated
        expression: >-
          oldObject == null
          || {{ include "berth.wishesChange" "metadata" }}
          || {{ include "berth.wishesChange" "spec.template.metadata" }}
  - name: rayclusters.berth.dev
    {{- include "berth.call" (list $ "/validate" "Fail") | nindent 4 }}
    rules: [{apiGroups: [ray.io], apiVersions: [v1], resources: [rayclusters], operations: [CREATE, UPDATE]}]
    sideEffects: None
    matchConditions:
      - name: for-berth-or-on-tpus
        expression: >-
          {{ include "berth.asksForBerth" (list $ "object.spec.?headGroupSpec.?template.?spec") }}
          || object.spec.?workerGroupSpecs.orValue([]).exists(group,
          {{ include "berth.asksForBerth" (list $ "group.?template.?spec") }}
          || {{ include "berth.hasTpus" (list $ "group.?template.?spec") }})
      # Scaling and suspending do not count as changes, so they go on while the webhook is down.
      - name: new-or-changed
        expression: >-
          oldObject == null
          || {{ include "berth.wishesChange" "metadata" }}
          {{- range list "groupName.orValue('')" "numOfHosts.orValue(1)" "template.orValue({})" }}
          || object.spec.?workerGroupSpecs.orValue([]).map(group, group.?{{ . }})
          != oldObject.spec.?workerGroupSpecs.orValue([]).map(group, group.?{{ . }})
          {{- end }}
  - name: jobsets.berth.dev
    {{- include "berth.call" (list $ "/validate" "Fail") | nindent 4 }}
    rules: [{apiGroups: [jobset.x-k8s.io], apiVersions: [v1alpha2], resources: [jobsets], operations: [CREATE, UPDATE]}]
    sideEffects: None
    matchConditions:
      - name: asks-for-berth
        expression: >-
          object.?spec.?replicatedJobs.orValue([]).exists(job,
          {{ include "berth.asksForBerth" (list $ "job.?template.?spec.?template.?spec") }})
      - name: new-or-reannotated
        expression: >-
          oldObject == null || {{ include "berth.wishesChange" "metadata" }}
  - name: trainjobs.berth.dev
    {{- include "berth.call" (list $ "/validate" "Fail") | nindent 4 }}
    rules: [{apiGroups: [trainer.kubeflow.org], apiVersions: [v1alpha1], resources: [trainjobs], operations: [CREATE, UPDATE]}]
    sideEffects: None
    matchConditions:
      # Its runtime names the scheduler, so only its annotations show that it is for Berth.
      - name: annotated-or-reannotated
        expression: >-
          oldObject == null
          ? object.metadata.?annotations.orValue({}).exists(key, key.startsWith('berth.dev/') && key != 'berth.dev/user')
          : {{ include "berth.wishesChange" "metadata" }}
  - name: statefulsets.berth.dev
    {{- include "berth.call" (list $ "/validate" "Fail") | nindent 4 }}
    rules: [{apiGroups: [apps], apiVersions: [v1], resources: [statefulsets], operations: [CREATE, UPDATE]}]
    sideEffects: None
    matchConditions:
      - name: asks-for-berth
        expression: >-
          {{ include "berth.asksForBerth" (list $ "object.spec.template.spec") }}
      # Those that LeaderWorkerSet makes are Parallel, so they never come here.
      - name: starts-in-order
        expression: object.spec.?podManagementPolicy.orValue('') != 'Parallel' && object.spec.?replicas.orValue(1) > 1
      - name: new-or-reannotated
        expression: >-
          oldObject == null
          || {{ include "berth.wishesChange" "metadata" }}
          || object.spec.template.metadata.?annotations != oldObject.spec.template.metadata.?annotations
  - name: virtualclusters.berth.dev
    {{- include "berth.call" (list $ "/warn" "Ignore") | nindent 4 }}
    rules:
      - {apiGroups: [berth.dev], apiVersions: [v1alpha1], resources: [virtualclusters, maintenancewindows], operations: [CREATE, UPDATE]}
    sideEffects: None
    matchConditions:
      - name: new-or-changed
        expression: oldObject == null || object.?spec != oldObject.?spec
