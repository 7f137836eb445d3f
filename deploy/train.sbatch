#!/usr/bin/env bash
# Runs a trainer with ckptd beside it, from the newest good save, until it has finished:
#   sbatch deploy/train.sbatch out python train.py --out out --resume={latest}
#
# Two minutes before the time limit, this script gets SIGUSR1. The trainer then gets SIGTERM, for a
# last save, and the job is requeued, up to MAX_REQUEUES times.
#SBATCH --signal=B:USR1@120
#SBATCH --requeue
#SBATCH --open-mode=append
set -uo pipefail

if [ $# -lt 2 ]; then
  echo "Usage: sbatch train.sbatch DIR COMMAND..." >&2
  exit 2
fi
mkdir -p -- "$1" && out=$(realpath -- "$1") || exit 2

# One task of an array has the array's own id, which would name all of them.
job=$SLURM_JOB_ID
[ "${SLURM_ARRAY_JOB_ID:-}" != "$job" ] || job=${job}_$SLURM_ARRAY_TASK_ID
ckptd=      # its process id
stopped=    # once the job is told to stop, the status to exit with
is_due=     # set if it is to be requeued when ckptd has ended

requeue() {
  is_due=
  if [ "${SLURM_RESTART_COUNT:-0}" -lt "${MAX_REQUEUES:=20}" ]; then
    echo "train.sbatch: Job $job is out of time, and goes back into the queue." >&2
    scontrol requeue "$job"
  else
    echo "train.sbatch: Job $job is out of time, and MAX_REQUEUES is $MAX_REQUEUES." >&2
  fi
}

on_warning() {
  [ -z "$stopped" ] || return 0
  stopped=143 is_due=1
  kill -TERM "$ckptd" 2>/dev/null
}

# When Slurm ends a job, it signals every process itself. A second signal could cut a save short.
on_stop() {
  local was_stopped=$stopped was_due=$is_due
  stopped=$1 is_due=
  case $(squeue --noheader --jobs "$job" --states all --format '%T %r') in
    # At once, since SIGKILL follows. But a job that someone has stopped stays so.
    *TimeLimit) if [ -z "$was_stopped" ] || [ -n "$was_due" ]; then requeue; fi ;;
    COMPLETING*) ;;
    *) [ -n "$was_stopped" ] || kill -TERM "$ckptd" 2>/dev/null ;;
  esac
}

ckptd run "$out" -- srun "${@:2}" <&0 &
ckptd=$!
trap on_warning USR1
trap 'on_stop 129' HUP
trap 'on_stop 130' INT
trap 'on_stop 143' TERM

# A signal ends a wait early. The last one gives ckptd's own status.
while kill -0 "$ckptd" 2>/dev/null; do wait "$ckptd"; done
wait "$ckptd"
status=$?

[ -z "$is_due" ] || requeue
# A trainer may exit with 0 after its last save, but that must not start an `afterok` job.
exit "${stopped:-$status}"
