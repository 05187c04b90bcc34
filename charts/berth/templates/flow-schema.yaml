# Renewals of the Lease would otherwise queue with every service account's requests, the scheduler's own binds among them,
# and a busy API server would end the leader's term. Kubernetes' own controllers have this level at precedences 100 and 200.
apiVersion: flowcontrol.apiserver.k8s.io/v1
kind: FlowSchema
metadata:
  name: berth-leader-election
  labels: {{- include "berth.labels" "scheduler" | nindent 4 }}
spec:
  matchingPrecedence: 210
  priorityLevelConfiguration: {name: leader-election}
  distinguisherMethod: {type: ByUser}
  rules:
    - subjects:
        - {kind: ServiceAccount, serviceAccount: {name: berth-scheduler, namespace: {{ quote .Release.Namespace }}}}
      resourceRules:
        - {apiGroups: [coordination.k8s.io], resources: [leases], namespaces: [kube-system], verbs: [get, create, update]}
