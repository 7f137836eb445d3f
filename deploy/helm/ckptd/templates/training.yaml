{{- if .Values.training.enabled }}
{{- $name := include "ckptd.name" . }}
{{- $domain := include "ckptd.domain" . }}
{{- $training := .Values.training }}
{{- $nodes := int $training.nodes }}
{{- $ownDisks := and (gt $nodes 1) (not $training.claim) }}
{{- if and $ownDisks (not (and .Values.etcd .Values.remote)) }}
{{- fail "Several nodes need training.claim for a shared volume, or etcd and remote for a disk each." }}
{{- end }}
apiVersion: batch/v1
kind: Job
metadata:
  name: {{ quote $name }}
  labels: {{- include "ckptd.labels" . | nindent 4 }}
spec:
  completionMode: Indexed
  completions: {{ $nodes }}
  parallelism: {{ $nodes }}
  backoffLimit: {{ mul $nodes $training.retries }}
  # A new Pod waits until the old one has made its last save.
  podReplacementPolicy: Failed
  {{- if not $ownDisks }}
  podFailurePolicy:
    rules:
      - {action: Ignore, onPodConditions: [{type: DisruptionTarget, status: "True"}]}
  {{- end }}
  template:
    metadata:
      labels: {{- include "ckptd.labels" . | nindent 8 }}
        app.kubernetes.io/component: training
        ckptd: daemon
    spec:
      {{- include "ckptd.pod" (list . $training) | nindent 6 }}
      subdomain: {{ quote $name }}
      # One rank's crash ends them all. If their Pods were replaced, every disk would go at once.
      restartPolicy: {{ if $ownDisks }}OnFailure{{ else }}Never{{ end }}
      terminationGracePeriodSeconds: {{ add $training.stopSeconds $training.graceSeconds 10 }}
      {{- if and $ownDisks (not $training.pod.affinity) }}
      # Two copies on one machine would be lost together.
      affinity:
        podAntiAffinity:
          requiredDuringSchedulingIgnoredDuringExecution:
            - topologyKey: kubernetes.io/hostname
              labelSelector:
                matchLabels: {batch.kubernetes.io/job-name: {{ quote $name }}}
      {{- end }}
      containers:
        - name: trainer
          image: {{ quote $training.image }}
          # An evicted trainer may save and exit with 0, which would complete the Job.
          command:
            - /bin/sh
            - -c
            - trap 'kill $!; wait $!; exit 143' TERM; "$@" & wait $!
            - sh
          args:
            - ckptd
            - run
            - $(RUN_DIR)
            - --name={{ include "ckptd.run" . }}
            - --job={{ $name }}-$(JOB_UID)
            {{- range concat $training.flags (list "--") $training.command }}
            - {{ quote . }}
            {{- end }}
          {{- include "ckptd.daemon" . | nindent 10 }}
            - {name: RUN_DIR, value: /checkpoints/{{ include "ckptd.run" . }}}
            - name: JOB_UID
              valueFrom:
                fieldRef: {fieldPath: "metadata.labels['batch.kubernetes.io/controller-uid']"}
            - name: NODE_RANK
              valueFrom:
                fieldRef: {fieldPath: "metadata.annotations['batch.kubernetes.io/job-completion-index']"}
            - {name: NNODES, value: "{{ $nodes }}"}
            - {name: MASTER_ADDR, value: {{ $name }}-0.{{ $domain }}}
            - {name: CKPTD_ADVERTISE, value: "{{ $name }}-$(NODE_RANK).{{ $domain }}:7420"}
            - {name: CKPTD_GRACE, value: "{{ int $training.graceSeconds }}"}
            - {name: XDG_STATE_HOME, value: /tmp}  # the Pod's user may have no home
            # On the volume, whatever the image says.
            - {name: CKPTD_STORE, value: $(RUN_DIR).ckptd}
            {{- with .Values.etcd }}
            - {name: CKPTD_ETCD, value: {{ quote . }}}
            {{- if not $.Values.settings.CKPTD_ETCD_PREFIX }}
            - {name: CKPTD_ETCD_PREFIX, value: /ckptd.{{ $.Release.Namespace }}.{{ $name }}}
            {{- end }}
            {{- end }}
            {{- if $ownDisks }}
            - {name: CKPTD_NODE_LOCAL, value: "true"}
            {{- if not .Values.settings.CKPTD_REPLICAS }}
            - {name: CKPTD_REPLICAS, value: "2"}
            {{- end }}
            {{- end }}
            {{- range $training.env }}
            - {{ toJson . }}
            {{- end }}
          resources: {{ toJson $training.resources }}
          securityContext: {{- include "ckptd.unprivileged" . | nindent 12 }}
          volumeMounts:
            - {name: checkpoints, mountPath: /checkpoints}
            - {name: ckptd, mountPath: /etc/ckptd, readOnly: true}
            - {name: shm, mountPath: /dev/shm}
            {{- $hasTmp := false }}
            {{- range $training.volumeMounts }}
            {{- $hasTmp = or $hasTmp (eq (clean (toString .mountPath)) "/tmp") }}
            - {{ toJson . }}
            {{- end }}
            {{- if not $hasTmp }}
            - {name: ckptd-tmp, mountPath: /tmp}  # a cluster's policy may make the root read-only
            {{- end }}
      volumes:
        - name: checkpoints
          {{- if $ownDisks }}
          ephemeral:
            volumeClaimTemplate:
              spec: {{- include "ckptd.claim" $training.volume | nindent 16 }}
          {{- else }}
          persistentVolumeClaim: {claimName: {{ $training.claim | default $name | quote }}}
          {{- end }}
        - {name: ckptd, secret: {secretName: {{ include "ckptd.secret" . }}}}
        - {name: shm, emptyDir: {medium: Memory}}
        - {name: ckptd-tmp, emptyDir: {}}
        {{- range $training.volumes }}
        - {{ toJson . }}
        {{- end }}
{{- if not (or $ownDisks $training.claim) }}
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: {{ quote $name }}
  labels: {{- include "ckptd.labels" . | nindent 4 }}
  annotations: {helm.sh/resource-policy: keep}
spec: {{- include "ckptd.claim" $training.volume | nindent 2 }}
{{- end }}
{{- end }}
