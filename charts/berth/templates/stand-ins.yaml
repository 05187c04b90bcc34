{{- /* The scheduler makes pods that never run, for autoscalers to add nodes for. */}}
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: {{- include "berth.metadata" (list $ "scheduler") | nindent 2 }}
rules:
  - {apiGroups: [""], resources: [pods], verbs: [create]}
  # To learn that an autoscaler can add no node for one.
  - {apiGroups: [""], resources: [events], verbs: [list]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: {{- include "berth.metadata" (list $ "scheduler") | nindent 2 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: berth-scheduler}
subjects:
  - {{ include "berth.subject" (list $ "scheduler") }}
---
# The scheduler can bind any pod, so the right to create one would otherwise let it run anything on any node.
{{ include "berth.policy" "stand-ins" }}
spec:
  matchConstraints:
    resourceRules:
      - {apiGroups: [""], apiVersions: [v1], operations: [CREATE, UPDATE], resources: [pods]}
  matchConditions:
    - name: the-scheduler
      expression: request.userInfo.username == 'system:serviceaccount:{{ .Release.Namespace }}:berth-scheduler'
    - name: new-or-a-stand-in
      expression: oldObject == null || oldObject.spec.schedulerName == 'berth-stand-in'
  validations:
    - expression: >-
        oldObject == null && object.spec.schedulerName == 'berth-stand-in' && !has(object.spec.nodeName)
        && object.metadata.labels.all(key, key != 'app.kubernetes.io/name')
        && object.spec.?serviceAccountName.orValue('default') == 'default'
        && size(object.spec.?volumes.orValue([])) == 0 && size(object.spec.?initContainers.orValue([])) == 0
        && object.spec.containers.all(each, each.image == 'stand-in.invalid/none')
      reason: Forbidden
      message: the scheduler may create only stand-ins, which cannot run, and may not change them
