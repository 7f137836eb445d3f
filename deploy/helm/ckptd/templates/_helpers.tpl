{{/* A StatefulSet's name has 52 characters at most, and the server's ends in "-server". */}}
{{- define "ckptd.name" -}}
{{- if not (regexMatch "^[a-z][a-z0-9-]{0,44}$" .Release.Name) -}}
{{- fail "The release's name goes into host names: begin with a letter, use no dot, and keep to 45 characters." -}}
{{- end -}}
{{ .Release.Name }}
{{- end }}

{{/* Releases of two namespaces may have one name and one bucket. */}}
{{- define "ckptd.run" -}}
{{ .Values.run | default (printf "%s_%s" .Release.Namespace .Release.Name) }}
{{- end }}

{{/* In full, as in a Pod's /etc/hosts, so that a job reaches its own daemon before DNS knows it. */}}
{{- define "ckptd.domain" -}}
{{ include "ckptd.name" . }}.{{ .Release.Namespace }}.svc.{{ .Values.clusterDomain }}
{{- end }}

{{- define "ckptd.secret" -}}
{{ .Values.secret | default (printf "%s-ckptd" .Release.Name) | quote }}
{{- end }}

{{- define "ckptd.labels" -}}
app.kubernetes.io/name: ckptd
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{/* Takes the chart and a section of the values, whose `pod` overrules these. */}}
{{- define "ckptd.pod" -}}
{{- $user := int (first .).Values.user -}}
{{- $context := dict "runAsUser" $user "runAsGroup" $user "runAsNonRoot" true "fsGroup" $user
  "fsGroupChangePolicy" "OnRootMismatch" "seccompProfile" (dict "type" "RuntimeDefault") -}}
{{ mergeOverwrite (dict "enableServiceLinks" false "securityContext" $context) (last .).pod | toYaml }}
{{- end }}

{{- define "ckptd.unprivileged" -}}
allowPrivilegeEscalation: false
capabilities: {drop: [ALL]}
{{- end }}

{{- define "ckptd.claim" -}}
accessModes: [ReadWriteOnce]
resources:
  requests: {storage: {{ .size }}}
{{- with .storageClass }}
storageClassName: {{ quote . }}
{{- end }}
{{- end }}

{{/* A daemon's ports and variables. It ends within `env`, so that more may follow. */}}
{{- define "ckptd.daemon" -}}
ports:
  - {name: ckptd-grpc, containerPort: 7420}
  - {name: ckptd-http, containerPort: 7421}
{{- with .Values.envSecret }}
envFrom:
  - secretRef: {name: {{ quote . }}}
{{- end }}
env:
  - {name: CKPTD_GRPC, value: "0.0.0.0:7420"}
  - {name: CKPTD_HTTP, value: "0.0.0.0:7421"}
  - {name: CKPTD_TLS_CERT, value: /etc/ckptd/tls.crt}
  - {name: CKPTD_TLS_KEY, value: /etc/ckptd/tls.key}
  - {name: CKPTD_TLS_CA, value: /etc/ckptd/ca.crt}
  - {name: CKPTD_PEER_CA, value: /etc/ckptd/ca.crt}
  - {name: CKPTD_TOKEN_FILE, value: /etc/ckptd/token}
  - {name: CKPTD_ADMIN_TOKEN_FILE, value: /etc/ckptd/admin-token}
  {{- with .Values.remote }}
  - {name: CKPTD_REMOTE, value: {{ quote . }}}
  {{- end }}
  {{- range $name, $value := .Values.settings }}
  - {name: {{ $name }}, value: {{ kindIs "string" $value | ternary $value (toJson $value) | quote }}}
  {{- end }}
{{- end }}
