# docs/deploy.md has examples.

# The run's name in refs and in the bucket. The default is NAMESPACE_RELEASE.
run: ""
# A bucket, as in s3://bucket/prefix. Its keys go in `envSecret`.
remote: ""
# HOST:PORT[,...]. Several nodes need it and `remote`, unless they share `training.claim`.
etcd: ""
# Variables for each daemon, as in {CKPTD_KEEP_LAST: 5}. See docs/configuration.md.
settings: {}
# A Secret with further variables for each daemon, such as AWS_* and CKPTD_WEBHOOK.
envSecret: ""
# A Secret with ca.crt, tls.crt, tls.key, token and admin-token. By default the release makes one.
secret: ""
# The image of deploy/Dockerfile, for the server and the followers.
image: ckptd
user: 1000
clusterDomain: cluster.local

training:
  enabled: true
  # It must have ckptd and /bin/sh.
  image: trainer
  command: [python, train.py, --out, $(RUN_DIR), "--resume={latest}"]
  # For `ckptd run`, as in [--stop-on-bad, --restarts=3].
  flags: []
  nodes: 1
  # How often each node may fail before the Job does.
  retries: 6
  # After SIGTERM, the trainer's time for a last save, and then ckptd's to check and upload it.
  stopSeconds: 60
  graceSeconds: 60
  # A claim that exists, in place of a new volume. For several nodes it must be ReadWriteMany.
  claim: ""
  # For the saves and their mirrors.
  volume: {size: 200Gi, storageClass: ""}
  resources: {}
  env: []
  volumes: []
  volumeMounts: []
  # More of the Pod's spec, such as nodeSelector, tolerations or imagePullSecrets.
  pod: {}

inference:
  enabled: false
  replicas: 1
  # What to follow. The default is the run.
  ref: ""
  # A daemon to follow, which takes `secret`. By default the release has a server of `remote`.
  server: ""
  image: vllm/vllm-openai
  command: [vllm, serve, /models/current, --port, "8000"]
  port: 8000
  # For both `follow --once` and `follow`, as in [--dtype=bfloat16].
  flags: [--to=pretrained]
  # For `follow` alone: how it reloads the engine.
  reload: ["--vllm=http://127.0.0.1:8000"]
  # For two versions, and one that is on its way.
  volume: {size: 100Gi, storageClass: ""}
  resources: {}
  followerResources:
    requests: {cpu: 500m, memory: 1Gi}
  env:
    - {name: VLLM_SERVER_DEV_MODE, value: "1"}
  volumes: []
  volumeMounts: []
  pod: {}

# Serves the bucket to the followers, during the Job and after it.
server:
  volume: {size: 200Gi, storageClass: ""}
  resources:
    requests: {cpu: 500m, memory: 512Mi}
    limits: {cpu: "4", memory: 5Gi}
  pod: {}

# These need the Prometheus Operator.
monitoring:
  # Has this release's daemons scraped.
  scrape: false
  # The alert rules cover all releases, so turn this on in one.
  rules: false
  # The labels that your Prometheus selects.
  labels: {}
