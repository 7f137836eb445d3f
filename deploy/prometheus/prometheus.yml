global:
  # Below --grace: a daemon that is stopping waits for a scrape of its last alarm.
  scrape_interval: 10s
  evaluation_interval: 10s

rule_files: [rules.yml]

scrape_configs:
  - job_name: ckptd
    # `ckptd serve`. Remove this if none runs, or it is reported as down.
    static_configs:
      - targets: ["127.0.0.1:7421"]
    # The jobs of `ckptd run`, from `ckptd jobs --discovery 127.0.0.1:7422`.
    http_sd_configs:
      - url: http://127.0.0.1:7422/
        refresh_interval: 5s

alerting:
  alertmanagers:
    - static_configs:
        - targets: ["127.0.0.1:9093"]
