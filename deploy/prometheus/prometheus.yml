global:
  # Below --grace: a daemon that is stopping waits for a scrape of its last alarm.
  scrape_interval: 10s
  evaluation_interval: 10s

rule_files: [rules.yml]

scrape_configs:
  - job_name: ckptd
    static_configs:
      - targets: ["127.0.0.1:7421"]

alerting:
  alertmanagers:
    - static_configs:
        - targets: ["127.0.0.1:9093"]
