apiVersion: 1
providers:
  - name: ckptd
    type: file
    options:
      path: /etc/grafana/dashboards
