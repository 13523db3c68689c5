# A team's deployment; see docs/deployment.md. The secrets come from .env.
name: steadyrun

x-database: &database
  STEADYRUN_DATABASE_URL: postgresql://steadyrun@postgres/steadyrun
  # Apart from the URL, so that any character will do.
  PGPASSWORD: ${POSTGRES_PASSWORD:?set it in .env}

x-check: &check
  interval: 10s
  timeout: 5s
  retries: 6
  start_period: 30s

services:
  postgres:
    image: postgres:18
    restart: unless-stopped
    environment:
      POSTGRES_USER: steadyrun
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD:?set it in .env}
    volumes:
      - postgres:/var/lib/postgresql
    healthcheck:
      <<: *check
      # Over TCP: while it sets itself up, it answers on its socket alone.
      test: [CMD, pg_isready, --host, 127.0.0.1, --username, steadyrun]

  # Its health check is in the Dockerfile.
  collector:
    build: {context: ., target: collector}
    restart: unless-stopped
    environment:
      <<: *database
      STEADYRUN_TOKEN: ${STEADYRUN_TOKEN:?set it in .env}
      STEADYRUN_PUBLIC_URL: ${STEADYRUN_PUBLIC_URL:-http://localhost:8750}
      STEADYRUN_NOTIFY: ${STEADYRUN_NOTIFY:-}
      STEADYRUN_KEEP_DAYS: ${STEADYRUN_KEEP_DAYS:-}
    ports:
      - ${BIND_ADDRESS:-127.0.0.1}:8750:8750
    volumes:
      - collector:/data
    depends_on:
      postgres: {condition: service_healthy}

  # Gives each of the other services a token of its own, and ends.
  tokens:
    build: {context: ., target: collector}
    entrypoint: [sh, -ec]
    command:
      - |
        steadyrun token create prometheus --role viewer --file /secrets/prometheus/token
        steadyrun token create alertmanager --role operator --file /secrets/alertmanager/token
        steadyrun token create compose-trainer --role trainer --file /trainer-home/token
    environment: *database
    volumes:
      - prometheus-token:/secrets/prometheus
      - alertmanager-token:/secrets/alertmanager
      - trainer-home:/trainer-home
    healthcheck: {disable: true}
    depends_on:
      postgres: {condition: service_healthy}

  # Neither of these two has a login, and whoever can reach Alertmanager can roll a run back. So they publish no port.
  prometheus:
    image: prom/prometheus:v3.16.0
    restart: unless-stopped
    command: [--config.file=/etc/prometheus/prometheus.yml, --storage.tsdb.path=/prometheus]
    volumes:
      - ./deploy/prometheus:/etc/prometheus:ro
      - prometheus-token:/secrets/prometheus:ro
      - prometheus:/prometheus
    healthcheck:
      <<: *check
      test: [CMD, wget, -q, -O, /dev/null, "http://127.0.0.1:9090/-/ready"]
    depends_on:
      tokens: {condition: service_completed_successfully}

  alertmanager:
    image: prom/alertmanager:v0.35.1
    restart: unless-stopped
    command: [--config.file=/etc/alertmanager/alertmanager.yml, --storage.path=/alertmanager, --cluster.listen-address=]
    volumes:
      - ./deploy/alertmanager:/etc/alertmanager:ro
      - alertmanager-token:/secrets/alertmanager:ro
      - alertmanager:/alertmanager
    healthcheck:
      <<: *check
      test: [CMD, wget, -q, -O, /dev/null, "http://127.0.0.1:9093/-/ready"]
    depends_on:
      tokens: {condition: service_completed_successfully}

  grafana:
    image: grafana/grafana:13.3.1
    restart: unless-stopped
    environment:
      GF_SECURITY_ADMIN_PASSWORD: ${GRAFANA_PASSWORD:?set it in .env}
      GF_ANALYTICS_REPORTING_ENABLED: "false"
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/dashboards/steadyrun.json
    ports:
      - ${BIND_ADDRESS:-127.0.0.1}:3000:3000
    volumes:
      - ./deploy/grafana/provisioning:/etc/grafana/provisioning:ro
      - ./deploy/grafana/dashboards:/etc/grafana/dashboards:ro
      - grafana:/var/lib/grafana
    healthcheck:
      <<: *check
      test: [CMD, wget, -q, -O, /dev/null, "http://127.0.0.1:3000/api/health"]
    depends_on:
      prometheus: {condition: service_healthy}

  trainer:
    profiles: [trainer]
    build: {context: ., target: trainer}
    command: /examples/${TRAINER_CONFIG:-gpu-grpo.toml}
    init: true
    shm_size: 16gb
    environment:
      STEADYRUN_URL: http://collector:8750
    volumes:
      - ./examples:/examples:ro
      - trainer-home:/trainer-home
      - trainer-work:/work
    deploy:
      resources:
        reservations:
          devices:
            - {driver: nvidia, count: all, capabilities: [gpu]}
    depends_on:
      collector: {condition: service_healthy}
      tokens: {condition: service_completed_successfully}

volumes:
  postgres:
  collector:
  prometheus:
  prometheus-token:
  alertmanager:
  alertmanager-token:
  grafana:
  trainer-home:
  trainer-work:
