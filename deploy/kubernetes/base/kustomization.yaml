apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - job.yaml
  - volumes.yaml
  - service.yaml
  # These two need the Prometheus Operator.
  - podmonitor.yaml
  - prometheusrule.yaml
configMapGenerator:
  # Settings for every daemon. The Secret named ckptd is mounted at /etc/ckptd.
  - name: ckptd
    literals:
      - CKPTD_GRPC=0.0.0.0:7420
      - CKPTD_HTTP=0.0.0.0:7421
      - CKPTD_TLS_CERT=/etc/ckptd/tls.crt
      - CKPTD_TLS_KEY=/etc/ckptd/tls.key
      - CKPTD_TOKEN_FILE=/etc/ckptd/token
      - CKPTD_GRACE=60
      - CKPTD_LOG_FORMAT=json
      - NVIDIA_VISIBLE_DEVICES=void
