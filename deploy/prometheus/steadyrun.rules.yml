# These alerts tell people and never act; actions.example.yml has some that do.
# Collectors that share a database all report every run, so each rule about runs aggregates them away.
groups:
  - name: steadyrun-runs
    rules:
      - alert: SteadyrunCriticalIncident
        expr: max by (run_id, run_name, attempt, rule, cause) (steadyrun_run_open_incidents{severity="critical", muted="false"})
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.run_name }} has a critical incident: {{ $labels.rule }}, cause {{ $labels.cause }}."
          link: &link '{{ with query "steadyrun_build_info" }}{{ . | first | label "public_url" }}{{ end }}/ui/runs/{{ $labels.run_id }}'

      - alert: SteadyrunWarningIncident
        expr: max by (run_id, run_name, attempt, rule, cause) (steadyrun_run_open_incidents{severity="warning", muted="false"})
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.run_name }} has a warning: {{ $labels.rule }}, cause {{ $labels.cause }}."
          link: *link

      # An incident that is mended between two scrapes is never seen open, but its rollback is counted.
      - alert: SteadyrunRolledBack
        expr: max by (run_id, run_name) (increase(steadyrun_run_commands_total{outcome="rolled_back"}[10m])) > 0
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.run_name }} was rolled back."
          link: *link

      - alert: SteadyrunCommandFailed
        expr: max by (run_id, run_name) (increase(steadyrun_run_commands_total{outcome="failed"}[10m])) > 0
        labels: {severity: critical}
        annotations:
          summary: "A command to {{ $labels.run_name }} failed."
          link: *link

      - alert: SteadyrunRunFailed
        expr: max by (run_id, run_name) (steadyrun_run_state{state="failed"})
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.run_name }} has crashed."
          link: *link

      - alert: SteadyrunRunLost
        expr: max by (run_id, run_name) (steadyrun_run_state{state="lost"})
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.run_name }} is no longer heard from."
          link: *link

      - alert: SteadyrunRunPaused
        expr: max by (run_id, run_name) (steadyrun_run_state{state="paused"})
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.run_name }} is paused, and its GPUs are idle."
          link: *link

      - alert: SteadyrunNoSteps
        expr: >-
          max by (run_id, run_name) (steadyrun_run_last_step_age_seconds) > 3600
          and on (run_id) steadyrun_run_state{state="running"}
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.run_name }} has finished no step for over an hour."
          link: *link

      - alert: SteadyrunNoHealthyCheckpoint
        expr: >-
          max by (run_id, run_name) (steadyrun_run_healthy_checkpoint_age_seconds) > 6 * 3600
          and on (run_id) steadyrun_run_state{state="running"}
        for: 1h
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.run_name }} has no healthy checkpoint from the last six hours."
          link: *link

  - name: steadyrun-collector
    rules:
      - alert: SteadyrunCollectorDown
        expr: up{job="steadyrun"} == 0 or absent(up{job="steadyrun"})
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: The collector or its database does not answer. Runs may be training unguarded.

      - alert: SteadyrunDatabaseDown
        expr: steadyrun_database_up == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: The collector cannot read its database. Runs are training unguarded.

      - alert: SteadyrunIngestFailing
        expr: sum by (job, instance) (rate(steadyrun_http_requests_total{handler="ingest", status=~"4xx|5xx"}[2m])) > 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: The collector is refusing a trainer's data. Check its log, its disk and the trainer's token.

      - alert: SteadyrunNotificationsFailing
        expr: max by (job) (steadyrun_notifications_retrying_age_seconds) > 300
        labels: {severity: warning}
        annotations:
          summary: A notification target has not taken a message for five minutes.

      - alert: SteadyrunRulesFileInvalid
        expr: steadyrun_rules_file_valid == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: The changed rules file was refused, and the earlier rules are in force.

      - alert: SteadyrunRunsOmitted
        expr: max by (job) (steadyrun_runs_omitted) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: There are more live runs than the metrics hold.
