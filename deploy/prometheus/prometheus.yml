global:
  # Keep this under two minutes, the span of the recent maxima.
  scrape_interval: 15s
  evaluation_interval: 15s

rule_files:
  - "*.rules.yml"

alerting:
  alertmanagers:
    - static_configs:
        - targets: ["alertmanager:9093"]

scrape_configs:
  - job_name: steadyrun
    authorization:
      credentials_file: /secrets/prometheus/token
    static_configs:
      - targets: ["collector:8750"]
