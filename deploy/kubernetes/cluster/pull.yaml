# The inference side: daemons that watch nothing, mirror each new version and serve it.
# A StatefulSet gives each a name that the certificate covers.
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: ckptd-pull
spec:
  serviceName: ckptd
  replicas: 2
  podManagementPolicy: Parallel
  selector:
    matchLabels:
      app: ckptd-pull
  template:
    metadata:
      labels:
        app: ckptd-pull
        ckptd: enabled
    spec:
      terminationGracePeriodSeconds: 75
      enableServiceLinks: false
      automountServiceAccountToken: false
      securityContext:
        runAsUser: 1000
        runAsGroup: 1000
        runAsNonRoot: true
        fsGroup: 1000
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: ckptd
          image: ckptd
          args: [serve]
          envFrom:
            - configMapRef: {name: ckptd}
            - secretRef: {name: ckptd-env, optional: true}
          env:
            - name: POD
              valueFrom:
                fieldRef: {fieldPath: metadata.name}
            - name: NAMESPACE
              valueFrom:
                fieldRef: {fieldPath: metadata.namespace}
            - name: CKPTD_ADVERTISE
              value: $(POD).ckptd.$(NAMESPACE).svc:7420
            - name: CKPTD_PULL
              value: runs/gpt
          ports:
            - {name: ckptd-grpc, containerPort: 7420}
            - {name: ckptd-http, containerPort: 7421}
          livenessProbe:
            httpGet: {path: /healthz, port: 7421, scheme: HTTPS}
            periodSeconds: 30
            timeoutSeconds: 10
            failureThreshold: 4
          readinessProbe:
            httpGet: {path: /readyz, port: 7421, scheme: HTTPS}
          resources:
            # It judges nothing, so it has no load worker. Two workers may outline a save at once.
            requests: {cpu: 500m, memory: 512Mi}
            limits: {cpu: "4", memory: 5Gi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: store, mountPath: /store}
            - {name: secret, mountPath: /etc/ckptd, readOnly: true}
            - {name: tmp, mountPath: /tmp}
      volumes:
        - name: secret
          secret: {secretName: ckptd}
        - name: tmp
          emptyDir: {}
  volumeClaimTemplates:
    - metadata:
        name: store
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: {storage: 200Gi}
