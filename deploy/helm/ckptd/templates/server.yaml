{{- if and .Values.inference.enabled (not .Values.inference.server) }}
{{- $name := include "ckptd.name" . }}
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: {{ $name }}-server
  labels: {{- include "ckptd.labels" . | nindent 4 }}
spec:
  serviceName: {{ quote $name }}
  selector:
    matchLabels: {{- include "ckptd.labels" . | nindent 6 }}
      app.kubernetes.io/component: server
  template:
    metadata:
      labels: {{- include "ckptd.labels" . | nindent 8 }}
        app.kubernetes.io/component: server
        ckptd: daemon
    spec:
      {{- include "ckptd.pod" (list . .Values.server) | nindent 6 }}
      containers:
        - name: ckptd
          image: {{ quote .Values.image }}
          args: [serve]
          {{- include "ckptd.daemon" . | nindent 10 }}
            - {name: CKPTD_STORE, value: /store}
            - {name: CKPTD_ADVERTISE, value: "{{ $name }}-server-0.{{ include "ckptd.domain" . }}:7420"}
            - {name: CKPTD_PULL, value: {{ .Values.inference.ref | default (include "ckptd.run" .) | quote }}}
          livenessProbe:
            httpGet: {path: /healthz, port: ckptd-http, scheme: HTTPS}
            periodSeconds: 30
            timeoutSeconds: 10
            failureThreshold: 4
          readinessProbe:
            httpGet: {path: /readyz, port: ckptd-http, scheme: HTTPS}
          resources: {{ toJson .Values.server.resources }}
          securityContext: {{- include "ckptd.unprivileged" . | nindent 12 }}
            readOnlyRootFilesystem: true
          volumeMounts:
            - {name: store, mountPath: /store}
            - {name: ckptd, mountPath: /etc/ckptd, readOnly: true}
            - {name: tmp, mountPath: /tmp}
      volumes:
        - {name: ckptd, secret: {secretName: {{ include "ckptd.secret" . }}}}
        - {name: tmp, emptyDir: {}}
  volumeClaimTemplates:
    - metadata: {name: store}
      spec: {{- include "ckptd.claim" .Values.server.volume | nindent 8 }}
{{- end }}
