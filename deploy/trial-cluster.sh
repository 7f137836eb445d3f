#!/usr/bin/env bash
# A local etcd, an S3 server and three daemons on loopback, until Ctrl-C. `make cluster` runs it.
set -euo pipefail
top=${1:-cluster}

for program in etcd weed curl; do
  if ! command -v $program >/dev/null; then
    echo "$program is missing. Install curl, and then etcd and weed with:" >&2
    echo "  micromamba create -y -p .tools -c conda-forge etcd seaweedfs" >&2
    exit 2
  fi
done

servers=() daemons=()
stop() {
  if [ ${#daemons[@]} != 0 ]; then
    kill "${daemons[@]}" || true
    wait "${daemons[@]}" || true
  fi
  kill -9 "${servers[@]}" || true  # weed takes half a minute over a SIGTERM
} 2>/dev/null
trap stop EXIT
trap 'exit 0' INT TERM
set -m  # Ctrl-C reaches only this script, so the daemons stop before their servers do

mkdir -p "$top"/{s3,a/runs,b/runs}
export AWS_ACCESS_KEY_ID=trial AWS_SECRET_ACCESS_KEY=trial AWS_REGION=us-east-1
export AWS_ENDPOINT_URL=http://127.0.0.1:7483 NO_PROXY=127.0.0.1 no_proxy=127.0.0.1
unset AWS_SESSION_TOKEN AWS_ENDPOINT AWS_ENDPOINT_URL_S3

etcd --data-dir "$top/etcd" --listen-peer-urls http://127.0.0.1:7471 \
  --{listen,advertise}-client-urls=http://127.0.0.1:7470 2>"$top/etcd.log" &
servers+=($!)
weed server -dir="$top/s3" -ip=127.0.0.1 -ip.bind=127.0.0.1 -master.telemetry=false -s3 \
  -master.port=7480 -volume.port=7481 -filer.port=7482 -s3.port=7483 -s3.port.iceberg=0 \
  -volume.max=100 -master.volumeSizeLimitMB=1024 &>"$top/s3.log" &
servers+=($!)

echo "Waiting for the S3 server."
until curl -so /dev/null -X PUT --aws-sigv4 aws:amz:us-east-1:s3 -u trial:trial $AWS_ENDPOINT_URL/ckpt; do
  kill -0 "${servers[1]}" 2>/dev/null || { echo "It did not start. See $top/s3.log." >&2; exit 2; }
  sleep 0.5
done

daemon() {
  ckptd serve --store "$top/$1/store" --grpc "127.0.0.1:$2" --http "127.0.0.1:$(($2 + 1))" \
    --etcd 127.0.0.1:7470 --remote s3://ckpt --replicas 2 "${@:3}" 2> >(sed -u "s/^/$1: /" >&2) &
  daemons+=($!)
}
daemon a 7420 "$top/a/runs" --node-local
daemon b 7430 "$top/b/runs" --node-local
daemon c 7440 --pull runs

for port in 7421 7431 7441; do
  curl -sf --retry 60 --retry-all-errors --retry-delay 1 -o /dev/null "127.0.0.1:$port/readyz"
done
echo "Save into $top/a/runs or $top/b/runs, then try \`ckptd nodes\` and \`ckptd ls\`."
echo "For \`ckptd latest s3://ckpt/runs/RUN\`, first point your shell at this S3 server:"
echo "  export AWS_ENDPOINT_URL=$AWS_ENDPOINT_URL AWS_ACCESS_KEY_ID=trial AWS_SECRET_ACCESS_KEY=trial"
wait -n "${servers[@]}" "${daemons[@]}"
