# CHECKPOINTS=/data/checkpoints TORCH_INDEX=URL docker compose -f deploy/compose.yaml up -d
name: ckptd

services:
  ckptd:
    image: ckptd
    pull_policy: build
    build:
      context: ..
      dockerfile: deploy/Dockerfile
      args: [TORCH_INDEX]
    user: ${TRAINER_USER:-1000:1000}
    # Through a published port, the daemon could not tell which of the host's users is calling.
    network_mode: host
    environment:
      CKPTD_WEBHOOK:
    volumes:
      - type: bind
        source: ${CHECKPOINTS:?set it to the directory that saves go to}
        target: /checkpoints
        read_only: true
      - store:/store
    read_only: true
    tmpfs: [/tmp]
    cap_drop: [ALL]
    # Above --grace, which is 25 s unless set.
    stop_grace_period: 40s
    restart: unless-stopped

  prometheus:
    image: prom/prometheus:v2.55.1
    network_mode: host
    command:
      - --config.file=/etc/prometheus/prometheus.yml
      - --storage.tsdb.path=/prometheus
      - --web.listen-address=127.0.0.1:9090
    volumes:
      - ./prometheus/prometheus.yml:/etc/prometheus/prometheus.yml:ro
      - ./prometheus/rules.yml:/etc/prometheus/rules.yml:ro
      - prometheus:/prometheus
    restart: unless-stopped

  alertmanager:
    image: prom/alertmanager:v0.28.1
    network_mode: host
    command:
      - --config.file=/etc/alertmanager/alertmanager.yml
      - --storage.path=/alertmanager
      - --web.listen-address=127.0.0.1:9093
      - --cluster.listen-address=
    volumes:
      - ./prometheus/alertmanager.yml:/etc/alertmanager/alertmanager.yml:ro
      - alertmanager:/alertmanager
    restart: unless-stopped

  grafana:
    image: grafana/grafana:11.6.0
    network_mode: host
    environment:
      GF_SERVER_HTTP_ADDR: 127.0.0.1
      GF_AUTH_ANONYMOUS_ENABLED: "true"
      GF_SECURITY_DISABLE_INITIAL_ADMIN_CREATION: "true"
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/dashboards/ckptd.json
    volumes:
      - ./grafana/datasource.yml:/etc/grafana/provisioning/datasources/ckptd.yml:ro
      - ./grafana/provider.yml:/etc/grafana/provisioning/dashboards/ckptd.yml:ro
      - ./grafana/dashboard.json:/etc/grafana/dashboards/ckptd.json:ro
    restart: unless-stopped

volumes:
  store:
  prometheus:
  alertmanager:
