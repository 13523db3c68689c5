# Alerts that act on a run. To use them, copy this file to actions.rules.yml and set your own thresholds.
# Keep `run_id`, which names the run, and `attempt`, which stops an old spike from acting after a rollback.
groups:
  - name: steadyrun-actions
    rules:
      - alert: GradientSpike
        expr: max by (run_id, run_name, attempt) (steadyrun_run_signal_recent_max{signal="grad_norm"}) > 100
        labels: {severity: critical, steadyrun_action: pause}
        annotations:
          summary: "The gradient norm of {{ $labels.run_name }} passed 100, or was not finite."

      # The minimum: the error has stayed high for all of the last two minutes.
      - alert: SamplerMismatch
        expr: max by (run_id, run_name, attempt) (steadyrun_run_signal_recent_min{signal="token_mult_prob_error"}) > 1.1
        for: 5m
        labels: {severity: critical, steadyrun_action: rollback, remedies: resync}
        annotations:
          summary: "The sampler of {{ $labels.run_name }} disagrees with its trainer."
