# promtool test rules deploy/prometheus/tests.yml
rule_files: [steadyrun.rules.yml, actions.example.yml]
evaluation_interval: 1m

tests:
  - name: two collectors give one alert with a link, and a muted incident gives none
    interval: 1m
    input_series:
      - series: 'steadyrun_build_info{public_url="https://host/steadyrun"}'
        values: 1x5
      - series: 'steadyrun_run_open_incidents{run_id="a", run_name="grpo", attempt="1", rule="spike", cause="optimization", severity="critical", muted="false", instance="one"}'
        values: _ 1 1 stale
      - series: 'steadyrun_run_open_incidents{run_id="a", run_name="grpo", attempt="1", rule="spike", cause="optimization", severity="critical", muted="false", instance="two"}'
        values: _ 1 1 stale
      - series: 'steadyrun_run_open_incidents{run_id="b", run_name="sft", attempt="1", rule="spike", cause="optimization", severity="critical", muted="true", instance="one"}'
        values: _ 1 1 stale
    alert_rule_test:
      - {alertname: SteadyrunCriticalIncident, eval_time: 0m, exp_alerts: []}
      - alertname: SteadyrunCriticalIncident
        eval_time: 1m
        exp_alerts:
          - exp_labels: {run_id: a, run_name: grpo, attempt: "1", rule: spike, cause: optimization, severity: critical}
            exp_annotations:
              summary: "grpo has a critical incident: spike, cause optimization."
              link: https://host/steadyrun/ui/runs/a
      - {alertname: SteadyrunCriticalIncident, eval_time: 3m, exp_alerts: []}

  - name: a warning has to last
    interval: 1m
    input_series:
      - series: 'steadyrun_run_open_incidents{run_id="a", run_name="grpo", attempt="1", rule="spike", cause="optimization", severity="warning", muted="false"}'
        values: 1x5
    alert_rule_test:
      - {alertname: SteadyrunWarningIncident, eval_time: 1m, exp_alerts: []}
      - alertname: SteadyrunWarningIncident
        eval_time: 2m
        exp_alerts:
          - exp_labels: {run_id: a, run_name: grpo, attempt: "1", rule: spike, cause: optimization, severity: warning}
            exp_annotations:
              summary: "grpo has a warning: spike, cause optimization."
              link: /ui/runs/a

  - name: rollbacks and failed commands are told for a while
    interval: 1m
    input_series:
      - series: 'steadyrun_run_commands_total{run_id="a", run_name="grpo", outcome="rolled_back"}'
        values: 0 0 1x20
      - series: 'steadyrun_run_commands_total{run_id="a", run_name="grpo", outcome="failed"}'
        values: 0x4 1x20
    alert_rule_test:
      - {alertname: SteadyrunRolledBack, eval_time: 1m, exp_alerts: []}
      - alertname: SteadyrunRolledBack
        eval_time: 2m
        exp_alerts:
          - exp_labels: {run_id: a, run_name: grpo, severity: warning}
            exp_annotations:
              summary: "grpo was rolled back."
              link: /ui/runs/a
      - {alertname: SteadyrunRolledBack, eval_time: 15m, exp_alerts: []}
      - {alertname: SteadyrunCommandFailed, eval_time: 2m, exp_alerts: []}
      - alertname: SteadyrunCommandFailed
        eval_time: 6m
        exp_alerts:
          - exp_labels: {run_id: a, run_name: grpo, severity: critical}
            exp_annotations:
              summary: "A command to grpo failed."
              link: /ui/runs/a

  - name: a run is paused, then lost, then has failed
    interval: 1m
    input_series:
      - series: 'steadyrun_run_state{run_id="a", run_name="grpo", state="paused"}'
        values: 1x19 stale
      - series: 'steadyrun_run_state{run_id="a", run_name="grpo", state="lost"}'
        values: _x20 1x4 stale
      - series: 'steadyrun_run_state{run_id="a", run_name="grpo", state="failed"}'
        values: _x25 1
    alert_rule_test:
      - {alertname: SteadyrunRunPaused, eval_time: 14m, exp_alerts: []}
      - alertname: SteadyrunRunPaused
        eval_time: 15m
        exp_alerts:
          - exp_labels: {run_id: a, run_name: grpo, severity: warning}
            exp_annotations:
              summary: "grpo is paused, and its GPUs are idle."
              link: /ui/runs/a
      - {alertname: SteadyrunRunLost, eval_time: 21m, exp_alerts: []}
      - alertname: SteadyrunRunLost
        eval_time: 22m
        exp_alerts:
          - exp_labels: {run_id: a, run_name: grpo, severity: critical}
            exp_annotations:
              summary: "grpo is no longer heard from."
              link: /ui/runs/a
      - {alertname: SteadyrunRunFailed, eval_time: 24m, exp_alerts: []}
      - alertname: SteadyrunRunFailed
        eval_time: 25m
        exp_alerts:
          - exp_labels: {run_id: a, run_name: grpo, severity: critical}
            exp_annotations:
              summary: "grpo has crashed."
              link: /ui/runs/a

  - name: only a running run is expected to step and to save
    interval: 1m
    input_series:
      - series: 'steadyrun_run_state{run_id="a", run_name="grpo", state="running"}'
        values: 1x90
      - series: 'steadyrun_run_state{run_id="b", run_name="sft", state="paused"}'
        values: 1x90
      - series: 'steadyrun_run_last_step_age_seconds{run_id="a", run_name="grpo"}'
        values: 0+60x90
      - series: 'steadyrun_run_last_step_age_seconds{run_id="b", run_name="sft"}'
        values: 0+60x90
      - series: 'steadyrun_run_healthy_checkpoint_age_seconds{run_id="a", run_name="grpo"}'
        values: 21000+60x90
      - series: 'steadyrun_run_healthy_checkpoint_age_seconds{run_id="b", run_name="sft"}'
        values: 21000+60x90
    alert_rule_test:
      - {alertname: SteadyrunNoSteps, eval_time: 70m, exp_alerts: []}
      - alertname: SteadyrunNoSteps
        eval_time: 80m
        exp_alerts:
          - exp_labels: {run_id: a, run_name: grpo, severity: warning}
            exp_annotations:
              summary: "grpo has finished no step for over an hour."
              link: /ui/runs/a
      - {alertname: SteadyrunNoHealthyCheckpoint, eval_time: 65m, exp_alerts: []}
      - alertname: SteadyrunNoHealthyCheckpoint
        eval_time: 75m
        exp_alerts:
          - exp_labels: {run_id: a, run_name: grpo, severity: warning}
            exp_annotations:
              summary: "grpo has no healthy checkpoint from the last six hours."
              link: /ui/runs/a

  - name: the collector's own health
    interval: 1m
    input_series:
      - series: 'up{job="steadyrun", instance="one"}'
        values: 1x9 0x10
      - series: 'steadyrun_database_up{job="steadyrun", instance="one"}'
        values: 1x9 0x10
      - series: 'steadyrun_rules_file_valid{job="steadyrun", instance="one"}'
        values: 1x9 0x10
      - series: 'steadyrun_runs_omitted{job="steadyrun", instance="one"}'
        values: 0x9 3x10
      - series: 'steadyrun_notifications_retrying_age_seconds{job="steadyrun", instance="one"}'
        values: 0x9 60+60x10
      - series: 'steadyrun_http_requests_total{job="steadyrun", instance="one", handler="ingest", status="5xx"}'
        values: 0x9 10+10x10
      - series: 'steadyrun_http_requests_total{job="steadyrun", instance="one", handler="api", status="4xx"}'
        values: 0+10x20
    alert_rule_test:
      - {alertname: SteadyrunCollectorDown, eval_time: 10m, exp_alerts: []}
      - alertname: SteadyrunCollectorDown
        eval_time: 18m
        exp_alerts:
          - exp_labels: {job: steadyrun, instance: one, severity: critical}
            exp_annotations:
              summary: "The collector or its database does not answer. Runs may be training unguarded."
      - {alertname: SteadyrunDatabaseDown, eval_time: 10m, exp_alerts: []}
      - alertname: SteadyrunDatabaseDown
        eval_time: 18m
        exp_alerts:
          - exp_labels: {job: steadyrun, instance: one, severity: critical}
            exp_annotations:
              summary: "The collector cannot read its database. Runs are training unguarded."
      - {alertname: SteadyrunRulesFileInvalid, eval_time: 10m, exp_alerts: []}
      - alertname: SteadyrunRulesFileInvalid
        eval_time: 18m
        exp_alerts:
          - exp_labels: {job: steadyrun, instance: one, severity: warning}
            exp_annotations:
              summary: "The changed rules file was refused, and the earlier rules are in force."
      - {alertname: SteadyrunIngestFailing, eval_time: 10m, exp_alerts: []}
      - alertname: SteadyrunIngestFailing
        eval_time: 18m
        exp_alerts:
          - exp_labels: {job: steadyrun, instance: one, severity: critical}
            exp_annotations:
              summary: "The collector is refusing a trainer's data. Check its log, its disk and the trainer's token."
      - {alertname: SteadyrunRunsOmitted, eval_time: 10m, exp_alerts: []}
      - alertname: SteadyrunRunsOmitted
        eval_time: 18m
        exp_alerts:
          - exp_labels: {job: steadyrun, severity: warning}
            exp_annotations:
              summary: "There are more live runs than the metrics hold."
      - {alertname: SteadyrunNotificationsFailing, eval_time: 10m, exp_alerts: []}
      - alertname: SteadyrunNotificationsFailing
        eval_time: 18m
        exp_alerts:
          - exp_labels: {job: steadyrun, severity: warning}
            exp_annotations:
              summary: "A notification target has not taken a message for five minutes."

  - name: the example actions keep the run and the attempt
    interval: 1m
    input_series:
      - series: 'steadyrun_run_signal_recent_max{run_id="a", run_name="grpo", attempt="2", signal="grad_norm"}'
        values: 1 99 500
      - series: 'steadyrun_run_signal_recent_min{run_id="a", run_name="grpo", attempt="2", signal="token_mult_prob_error"}'
        values: 1.02 1.3x9
    alert_rule_test:
      - {alertname: GradientSpike, eval_time: 1m, exp_alerts: []}
      - alertname: GradientSpike
        eval_time: 2m
        exp_alerts:
          - exp_labels: {run_id: a, run_name: grpo, attempt: "2", severity: critical, steadyrun_action: pause}
            exp_annotations:
              summary: "The gradient norm of grpo passed 100, or was not finite."
      - {alertname: SamplerMismatch, eval_time: 5m, exp_alerts: []}
      - alertname: SamplerMismatch
        eval_time: 6m
        exp_alerts:
          - exp_labels: {run_id: a, run_name: grpo, attempt: "2", severity: critical, steadyrun_action: rollback, remedies: resync}
            exp_annotations:
              summary: "The sampler of grpo disagrees with its trainer."
