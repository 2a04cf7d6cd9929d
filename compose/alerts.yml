# Every core reports the deployment's gauges, so the rules take their maximum, never their sum.
groups:
  - name: heartbeat-orchestrator
    rules:
      - alert: ServiceDown
        expr: up{job="orchestrator"} == 0
        for: 2m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.instance }} does not answer scrapes. Check that it is running."
      - alert: ServiceNotReady
        expr: orchestrator_ready == 0
        for: 2m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.instance }} is not ready. Its /readyz says why."
      - alert: DependencyLost
        expr: max by (dependency) (orchestrator_dependency_up) == 0
        for: 1m
        labels: { severity: critical }
        annotations:
          summary: "No service can reach {{ $labels.dependency }}. Work waits until it is back."
      - alert: HeartbeatStopped
        expr: min(orchestrator_heartbeat_age_seconds) > 60 or absent(orchestrator_heartbeat_age_seconds)
        for: 1m
        labels: { severity: critical }
        annotations:
          summary: "No schedule or retry can fire. Check core with `orchestrator doctor`."
      - alert: OutboxStuck
        expr: max(orchestrator_outbox_age_seconds) > 60
        for: 2m
        labels: { severity: critical }
        annotations:
          summary: "Events are not reaching Kafka. Read core's log."
      - alert: RetriesLate
        expr: max(orchestrator_timer_lag_seconds) > 60
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "Due retries are not being released. Read core's log."
      - alert: JobHasNoWorker
        expr: max by (job_name) (orchestrator_ready_lanes > 0 and orchestrator_job_workers == 0 and orchestrator_job_paused == 0)
        for: 2m
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.job_name }} has work, and no running worker knows the job."
      - alert: BacklogOld
        expr: max by (job_name, queue) (orchestrator_backlog_age_seconds and orchestrator_job_paused == 0) > 300
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "Pages of {{ $labels.job_name }} wait for a slot. Add workers for queue {{ $labels.queue }}."
      - alert: RunsFailed
        expr: max by (job_name) (orchestrator_failed_runs_last_hour) > 0
        labels: { severity: warning }
        annotations:
          summary: "A run of {{ $labels.job_name }} failed in the last hour. See `orchestrator runs list --state failed`."
      - alert: RecordsFailing
        expr: sum by (job_name) (rate(orchestrator_records_total{outcome="failed"}[10m])) / sum by (job_name) (rate(orchestrator_records_total[10m])) > 0.05
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "Over 5% of the records of {{ $labels.job_name }} fail. See `orchestrator runs errors RUN`."
      - alert: BreakerOpen
        expr: max by (resource) (orchestrator_breaker_open) == 1
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.resource }} is failing, and its pages wait."
      - alert: DeadLettersOpen
        expr: max(orchestrator_open_dead_letters) > 0
        for: 15m
        labels: { severity: warning }
        annotations:
          summary: "Dead letters await review. See `orchestrator dead-letters list`."
      - alert: ScheduleBroken
        expr: max(orchestrator_schedule_errors) > 0
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "A schedule cannot fire. See `orchestrator schedules list`."
