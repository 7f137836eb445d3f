{{- define "ckptd.follower" -}}
{{- $inference := .Values.inference -}}
image: {{ quote .Values.image }}
env:
  - name: CKPTD_SERVER
    value: {{ $inference.server | default (printf "%s-server-0.%s:7420" .Release.Name (include "ckptd.domain" .)) | quote }}
  - {name: CKPTD_TLS_CA, value: /etc/ckptd/ca.crt}
  - {name: CKPTD_TOKEN_FILE, value: /etc/ckptd/token}
resources: {{ toJson $inference.followerResources }}
securityContext: {{- include "ckptd.unprivileged" . | nindent 2 }}
  readOnlyRootFilesystem: true
volumeMounts:
  - {name: models, mountPath: /models}
  - {name: ckptd, mountPath: /etc/ckptd, readOnly: true}
  - {name: tmp, mountPath: /tmp}
  {{- range $inference.volumeMounts }}
  - {{ toJson . }}
  {{- end }}
{{- end }}

{{- if .Values.inference.enabled }}
{{- $inference := .Values.inference }}
{{- if and $inference.server (not .Values.secret) }}
{{- fail "With inference.server, set secret to one that has that daemon's ca.crt and token." }}
{{- else if not (or $inference.server .Values.remote) }}
{{- fail "The Job's daemon ends with the Job, so inference needs remote, or inference.server." }}
{{- end }}
{{- $follow := concat (list "follow" ($inference.ref | default (include "ckptd.run" .)) "/models/current") $inference.flags }}
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ include "ckptd.name" . }}-engine
  labels: {{- include "ckptd.labels" . | nindent 4 }}
spec:
  replicas: {{ int $inference.replicas }}
  selector:
    matchLabels: {{- include "ckptd.labels" . | nindent 6 }}
      app.kubernetes.io/component: engine
  template:
    metadata:
      labels: {{- include "ckptd.labels" . | nindent 8 }}
        app.kubernetes.io/component: engine
    spec:
      {{- include "ckptd.pod" (list . $inference) | nindent 6 }}
      initContainers:
        - name: first-model
          args: {{ append $follow "--once" | toJson }}
          {{- include "ckptd.follower" . | nindent 10 }}
      containers:
        - name: engine
          image: {{ quote $inference.image }}
          command: {{ toJson $inference.command }}
          env:
            # The image may not know the Pod's user.
            - {name: HOME, value: /tmp}
            - {name: USER, value: engine}
            {{- range $inference.env }}
            - {{ toJson . }}
            {{- end }}
          ports:
            - {name: http, containerPort: {{ int $inference.port }}}
          readinessProbe:
            httpGet: {path: /health, port: http}
          resources: {{ toJson $inference.resources }}
          securityContext: {{- include "ckptd.unprivileged" . | nindent 12 }}
          volumeMounts:
            - {name: models, mountPath: /models, readOnly: true}
            - {name: shm, mountPath: /dev/shm}
            {{- range $inference.volumeMounts }}
            - {{ toJson . }}
            {{- end }}
        - name: follow
          args: {{ concat $follow $inference.reload | toJson }}
          {{- include "ckptd.follower" . | nindent 10 }}
      volumes:
        # Not an emptyDir: filling one gets the whole Pod evicted.
        - name: models
          ephemeral:
            volumeClaimTemplate:
              spec: {{- include "ckptd.claim" $inference.volume | nindent 16 }}
        - name: ckptd
          secret:
            secretName: {{ include "ckptd.secret" . }}
            items: [{key: ca.crt, path: ca.crt}, {key: token, path: token}]
        - {name: shm, emptyDir: {medium: Memory}}
        - {name: tmp, emptyDir: {}}
        {{- range $inference.volumes }}
        - {{ toJson . }}
        {{- end }}
---
apiVersion: v1
kind: Service
metadata:
  name: {{ include "ckptd.name" . }}-engine
  labels: {{- include "ckptd.labels" . | nindent 4 }}
spec:
  selector: {{- include "ckptd.labels" . | nindent 4 }}
    app.kubernetes.io/component: engine
  ports:
    - {name: http, port: {{ int $inference.port }}}
{{- end }}
