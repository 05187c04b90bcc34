# Prometheus alert rules for Berth. Name this file in `rule_files`, or set the chart's `monitoring.enabled`.
# Gauges are read with `max`, so a change of leader does not start an alert's `for` again.
groups:
  - name: berth
    rules:
      - alert: BerthNoLeader
        expr: absent(berth_leader == 1)
        for: 3m
        labels: {severity: critical}
        annotations:
          summary: No Berth scheduler leads, so no job starts.
          description: >-
            Running jobs go on. Run `berth doctor`, and read the logs of the Deployment berth-scheduler.
            If a scheduler does lead, Prometheus is not scraping it.

      - alert: BerthViewStale
        expr: max(berth_leader) == 1 unless max(berth_view_current) == 1
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: The Berth scheduler cannot watch the cluster, so it decides nothing.
          description: >-
            The leader's log names the watch that fails. Check that the API server answers, and run `berth doctor`.
            `berth install` restores the scheduler's rights.

      - alert: BerthBindsFailing
        expr: sum(rate(berth_binds_total{result="failed"}[10m])) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: The API server keeps failing Berth's requests to bind pods.
          description: >-
            `berth status` shows the jobs that wait, and `berth explain JOB` gives the server's message.
            Look for an admission webhook or policy that denies pods/binding.

      - alert: BerthSchedulerSaturated
        expr: max(rate(berth_deciding_seconds_sum[10m])) > 0.8
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: The Berth scheduler is deciding for {{ $value | humanizePercentage }} of the time, so jobs start late.
          description: >-
            Give it a whole core in `scheduler.resources`, with no CPU limit. More replicas do not help, since only one leads.

      - alert: BerthEstimatesStale
        expr: time() - max(berth_estimates_timestamp_seconds) > 600 and max(berth_view_current) == 1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Berth's start estimates are out of date.
          description: >-
            Scheduling is not affected. Look for "cannot estimate starts" in the leader's log. If that is not there,
            give it more CPU in `scheduler.resources`.

      - alert: BerthGuaranteeShort
        expr: max by (virtual_cluster) (berth_virtual_cluster_gpus{state="unseated"}) > 0
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: Virtual cluster {{ $labels.virtual_cluster }} is short of {{ $value }} guaranteed devices.
          description: >-
            `berth status` names the guarantee and the cause. Repair, uncordon or add nodes, or lower a guarantee.
            `berth plan --live FILE` checks a change first.

      - alert: BerthGPUsFailed
        expr: max by (model) (berth_gpus{state="failed"}) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value }} of the {{ $labels.model }} devices have failed."
          description: >-
            Berth places nothing on them. `berth status` shows where they are, and `kubectl describe node NODE` why.
            Reset the card, or drain and reboot its node.

      - alert: BerthGangsBreaking
        expr: sum(increase(berth_evicted_gangs_total{cause="broken"}[1h])) >= 5
        labels: {severity: warning}
        annotations:
          summary: Gangs keep losing members that cannot be replaced, and lose their work.
          description: >-
            In `berth history -A --since 1h -o csv`, look for nodes that the runs with the cause `broken` have in common,
            and cordon those.

      - alert: BerthWebhookDown
        expr: absent(berth_webhook_certificate_expiry_timestamp_seconds)
        for: 3m
        labels: {severity: critical}
        annotations:
          summary: No replica of Berth's webhook is up.
          description: >-
            Some of Berth's pods cannot be created, history cannot be read, and no namespace can finish deleting.
            Run `berth doctor`, and read the logs of the Deployment berth-webhook.

      - alert: BerthCertificateExpiring
        expr: min(berth_webhook_certificate_expiry_timestamp_seconds) - time() < 14 * 86400
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: The certificate of Berth's webhook has less than 14 days left, and should have been renewed.
          description: >-
            Once it ends, the API server cannot call the webhook. Read the logs of the Deployment berth-webhook or,
            with cert-manager, run `kubectl describe certificate` in Berth's namespace.

      - alert: BerthRecorderDown
        expr: absent(berth_recorded_until_timestamp_seconds)
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: Berth's recorder is not running, so history cannot be read.
          description: >-
            Ended runs wait in the journal, which drops the oldest when it is full. Run `berth doctor`,
            and check that the PersistentVolumeClaim berth-recorder is bound.

      - alert: BerthRecorderBehind
        expr: time() - max(berth_recorded_until_timestamp_seconds) > 300
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Berth's recorder is not storing runs.
          description: >-
            Ended runs wait in the journal, which drops the oldest when it is full. `berth doctor` names the cause,
            such as a full volume or a database that does not answer.
