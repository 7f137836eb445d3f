#!/usr/bin/env bash
# Runs a trainer with ckptd beside it, from the newest valid checkpoint:
#   sbatch deploy/train.sbatch out python train.py --out out --resume={latest}
# A command with no {latest} gets `--resume {latest}` at its end.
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
[[ $* == *'{latest}'* ]] || set -- "$@" --resume '{latest}'

exec ckptd run "$out" -- srun "$@"
