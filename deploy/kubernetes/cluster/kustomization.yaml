apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - ../base
  - pull.yaml
patches:
  - path: job.yaml
  - target: {kind: PersistentVolumeClaim}
    patch: |
      $patch: delete
      apiVersion: v1
      kind: PersistentVolumeClaim
      metadata: {name: every}
configMapGenerator:
  - name: ckptd
    behavior: merge
    literals:
      # Yours go here. The bucket's AWS_* keys go in the Secret named ckptd-env.
      - CKPTD_ETCD=etcd:2379
      - CKPTD_REMOTE=s3://bucket/prefix
      - CKPTD_REPLICAS=2
      - CKPTD_PEER_CA=/etc/ckptd/ca.crt
