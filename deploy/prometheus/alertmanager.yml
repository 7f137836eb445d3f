route:
  receiver: team
  group_by: [alertname, namespace, run]
  group_wait: 5s
  group_interval: 30s

receivers:
  # Until it has a destination, alerts show only on Alertmanager's own page.
  - name: team
    # slack_configs:
    #   - api_url_file: /run/secrets/slack-url
    #     send_resolved: true
