{{- if or .Values.training.enabled .Values.inference.enabled }}
# Gives each daemon of the release its host name.
apiVersion: v1
kind: Service
metadata:
  name: {{ include "ckptd.name" . | quote }}
  labels: {{- include "ckptd.labels" . | nindent 4 }}
spec:
  clusterIP: None
  # A job's nodes must find each other while they start and stop.
  publishNotReadyAddresses: true
  selector: {{- include "ckptd.labels" . | nindent 4 }}
    ckptd: daemon
  ports:
    - {name: grpc, port: 7420}
    - {name: https, port: 7421}
{{- if not .Values.secret }}
---
apiVersion: v1
kind: Secret
metadata:
  name: {{ include "ckptd.secret" . }}
  labels: {{- include "ckptd.labels" . | nindent 4 }}
data:
  {{- with lookup "v1" "Secret" .Release.Namespace (printf "%s-ckptd" .Release.Name) }}
  {{- toYaml .data | nindent 2 }}
  {{- else }}
  {{- $ca := genCA "ckptd CA" 3650 }}
  {{- $domain := include "ckptd.domain" . }}
  {{- $names := list (printf "*.%s" $domain) $domain "ckptd" "localhost" }}
  {{- $certificate := genSignedCert "ckptd" (list "127.0.0.1") $names 3650 $ca }}
  ca.crt: {{ b64enc $ca.Cert }}
  tls.crt: {{ b64enc $certificate.Cert }}
  tls.key: {{ b64enc $certificate.Key }}
  token: {{ randAlphaNum 48 | b64enc }}
  admin-token: {{ randAlphaNum 48 | b64enc }}
  {{- end }}
{{- end }}
{{- end }}
