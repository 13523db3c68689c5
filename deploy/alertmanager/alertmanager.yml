route:
  receiver: people
  group_by: [run_id, alertname]
  group_wait: 10s
  group_interval: 1m
  repeat_interval: 4h
  routes:
    # An alert acts only if its rule gives it this label. People hear of it as well.
    - matchers: ['steadyrun_action="pause"']
      receiver: steadyrun-pause
      group_wait: 0s
      continue: true
    - matchers: ['steadyrun_action="rollback"']
      receiver: steadyrun-rollback
      group_wait: 0s
      continue: true
    - receiver: people

inhibit_rules:
  - source_matchers: ['severity="critical"', 'run_id!=""']
    target_matchers: ['alertname="SteadyrunWarningIncident"']
    equal: [run_id]

receivers:
  # Alerts reach nobody until this receiver has a destination, such as one of these.
  - name: people
    # slack_configs:
    #   - api_url_file: /etc/alertmanager/slack.secret
    #     send_resolved: true
    #     text: "{{ range .Alerts }}{{ .Annotations.summary | html }} {{ .Annotations.link }}\n{{ end }}"
    # webhook_configs:
    #   - url: http://pager.example/alerts

  - name: steadyrun-pause
    webhook_configs:
      - url: http://collector:8750/api/v1/webhooks/pause
        send_resolved: false
        http_config: &operator
          authorization:
            credentials_file: /secrets/alertmanager/token

  - name: steadyrun-rollback
    webhook_configs:
      - url: http://collector:8750/api/v1/webhooks/rollback
        send_resolved: false
        http_config: *operator
