apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: ckptd
spec:
  selector:
    matchLabels:
      ckptd: enabled
  podMetricsEndpoints:
    - port: ckptd-http
      # Below CKPTD_GRACE: a daemon that is stopping waits for a scrape of its last alarm.
      interval: 10s
      scheme: https
      tlsConfig:
        serverName: ckptd
        ca:
          secret: {name: ckptd, key: ca.crt}
      authorization:
        credentials: {name: ckptd, key: token}
      relabelings:
        # CkptdDown looks for this label.
        - {action: replace, targetLabel: job, replacement: ckptd}
