{{- if .Values.monitoring.scrape }}
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: {{ include "ckptd.name" . | quote }}
  labels: {{ toJson .Values.monitoring.labels }}
spec:
  selector:
    matchLabels: {{- include "ckptd.labels" . | nindent 6 }}
      ckptd: daemon
  podMetricsEndpoints:
    - port: ckptd-http
      # Below graceSeconds: a daemon that is stopping waits for a scrape of its last alarm.
      interval: 10s
      scheme: https
      tlsConfig:
        serverName: ckptd
        ca:
          secret: {name: {{ include "ckptd.secret" . }}, key: ca.crt}
      authorization:
        credentials: {name: {{ include "ckptd.secret" . }}, key: token}
      relabelings:
        # A Pod that is pulling its image, or has ended, is not down.
        - {action: keep, sourceLabels: [__meta_kubernetes_pod_phase], regex: Running}
        - {action: replace, targetLabel: job, replacement: ckptd}
        - {action: replace, targetLabel: release, replacement: {{ quote .Release.Name }}}
        {{- if and .Values.training.claim (gt (int .Values.training.nodes) 1) }}
        # Of nodes that share a volume only one has a daemon, so CkptdDown must pass them over.
        - action: replace
          sourceLabels: [__meta_kubernetes_pod_label_app_kubernetes_io_component]
          regex: training
          targetLabel: job
          replacement: ckptd-shared
        {{- end }}
{{- end }}
{{- if .Values.monitoring.rules }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  # The same in each release, so that Helm refuses a second copy.
  name: ckptd
  labels: {{ toJson .Values.monitoring.labels }}
spec: {{- .Files.Get "rules.yml" | replace "http://{{" "https://{{" | fromYaml | toYaml | nindent 2 }}
{{- end }}
