#!/usr/bin/env bash
# Runs a trainer with ckptd beside it, and adds `--resume PATH` if there is a valid checkpoint:
#   sbatch deploy/train.sbatch out python train.py --out out
#
# Two minutes before the time limit, SIGTERM goes to the trainer alone, for a last save.
#SBATCH --signal=TERM@120
set -euo pipefail

if [ $# -lt 2 ]; then
  echo "Usage: sbatch train.sbatch DIR COMMAND..." >&2
  exit 2
fi
mkdir -p -- "$1"
out=$(realpath -- "$1")
shift
export CKPTD_STORE=${CKPTD_STORE:-$out.ckptd}

status=0
checkpoint=$(ckptd latest "$out") || status=$?
case $status in
  0) set -- "$@" --resume "$checkpoint" ;;
  3) ;; # none yet
  *) exit $status ;; # starting afresh would overwrite saves that may yet be rescued
esac

CUDA_VISIBLE_DEVICES='' ckptd serve "$out" &
daemon=$!

# bash runs a trap only once the trainer has exited.
cancelled=no
trap 'cancelled=yes' TERM
status=0
srun "$@" || status=$?

# scancel signals ckptd too, and a second signal would cut its grace time short.
if [ $cancelled = yes ]; then
  timeout 30 tail --pid=$daemon -f /dev/null || true
fi
kill -TERM $daemon 2>/dev/null || true
wait $daemon || echo "ckptd exited with status $?. The last save may not have been judged." >&2
exit $status
