apiVersion: batch/v1
kind: Job
metadata:
  name: train
spec:
  # A store has one owner, so a new Pod waits until the old one is gone.
  podReplacementPolicy: Failed
  template:
    metadata:
      labels:
        ckptd: enabled
    spec:
      restartPolicy: Never
      # The trainer's time to stop, then CKPTD_GRACE: a sidecar is signalled after the trainer exits.
      terminationGracePeriodSeconds: 120
      # Or the Service named ckptd would add CKPTD_* variables of its own.
      enableServiceLinks: false
      securityContext:
        # One user for both: some writers make files that only their owner can read.
        runAsUser: 1000
        runAsGroup: 1000
        runAsNonRoot: true
        fsGroup: 1000
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: {type: RuntimeDefault}
      initContainers:
        - name: ckptd
          image: ckptd
          restartPolicy: Always
          args: [serve, runs=/checkpoints]
          envFrom:
            - configMapRef: {name: ckptd}
            - secretRef: {name: ckptd-env, optional: true}
          ports:
            - {name: ckptd-grpc, containerPort: 7420}
            - {name: ckptd-http, containerPort: 7421}
          # A startup probe would delay the trainer, and a readiness probe would gate its Pod.
          livenessProbe:
            httpGet: {path: /healthz, port: 7421, scheme: HTTPS}
            periodSeconds: 30
            timeoutSeconds: 10
            failureThreshold: 4
          resources:
            # docs/deploy.md gives the reasons. Beside a busy trainer, the request is all the CPU
            # that ckptd gets, and a check takes about a second of it for each GiB.
            requests: {cpu: "1", memory: 1Gi}
            # Above what a load test (8 GiB) and two checks (2 GiB each) may take together.
            limits: {cpu: "4", memory: 13Gi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: checkpoints, mountPath: /checkpoints, readOnly: true}
            - {name: ckptd-store, mountPath: /store}
            - {name: ckptd-secret, mountPath: /etc/ckptd, readOnly: true}
            - {name: ckptd-tmp, mountPath: /tmp}
      containers:
        # Yours goes here.
        - name: trainer
          image: trainer
          command: [python, train.py, --out, /checkpoints/gpt]
          resources:
            # Containers share the CPU by their requests. With none, the trainer yields to ckptd.
            requests: {cpu: "8", memory: 32Gi}
            limits: {nvidia.com/gpu: 1}
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: checkpoints, mountPath: /checkpoints}
      volumes:
        - name: checkpoints
          persistentVolumeClaim: {claimName: checkpoints}
        # Not an emptyDir: filling one gets the whole Pod evicted.
        - name: ckptd-store
          persistentVolumeClaim: {claimName: ckptd-store}
        - name: ckptd-secret
          secret: {secretName: ckptd}
        - name: ckptd-tmp
          emptyDir: {}
