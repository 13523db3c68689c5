apiVersion: 1
providers:
  - name: Steadyrun
    type: file
    options:
      path: /etc/grafana/dashboards
