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
    environment:
      CKPTD_GRPC: 0.0.0.0:7420
      CKPTD_HTTP: 0.0.0.0:7421
      # Only for this project's own network and the host's loopback.
      CKPTD_INSECURE: "true"
      CKPTD_WEBHOOK:
    volumes:
      - type: bind
        source: ${CHECKPOINTS:?set it to the directory that saves go to}
        target: /checkpoints
        read_only: true
      - store:/store
    ports: ["127.0.0.1:7420:7420", "127.0.0.1:7421:7421"]
    read_only: true
    tmpfs: [/tmp]
    cap_drop: [ALL]
    # Above --grace, which is 25 s unless set.
    stop_grace_period: 40s
    restart: unless-stopped

  prometheus:
    image: prom/prometheus:v2.55.1
    volumes:
      - ./prometheus/prometheus.yml:/etc/prometheus/prometheus.yml:ro
      - ./prometheus/rules.yml:/etc/prometheus/rules.yml:ro
      - prometheus:/prometheus
    ports: ["127.0.0.1:9090:9090"]
    restart: unless-stopped

  alertmanager:
    image: prom/alertmanager:v0.28.1
    command:
      - --config.file=/etc/alertmanager/alertmanager.yml
      - --storage.path=/alertmanager
      - --cluster.listen-address=
    volumes:
      - ./prometheus/alertmanager.yml:/etc/alertmanager/alertmanager.yml:ro
      - alertmanager:/alertmanager
    ports: ["127.0.0.1:9093:9093"]
    restart: unless-stopped

  grafana:
    image: grafana/grafana:11.6.0
    environment:
      GF_AUTH_ANONYMOUS_ENABLED: "true"
      GF_SECURITY_DISABLE_INITIAL_ADMIN_CREATION: "true"
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/dashboards/ckptd.json
    volumes:
      - ./grafana/datasource.yml:/etc/grafana/provisioning/datasources/ckptd.yml:ro
      - ./grafana/provider.yml:/etc/grafana/provisioning/dashboards/ckptd.yml:ro
      - ./grafana/dashboard.json:/etc/grafana/dashboards/ckptd.json:ro
    ports: ["127.0.0.1:3000:3000"]
    restart: unless-stopped

volumes:
  store:
  prometheus:
  alertmanager:
