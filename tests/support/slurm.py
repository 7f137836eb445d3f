"""A real Slurm with two nodes, in a network namespace that has only loopback.

Each daemon has a host name and process ids of its own. So ckptd takes the nodes for two machines,
and killing a daemon's `unshare` ends all that it has started.
"""

import contextlib
import os
import shlex
import subprocess
import tempfile
from pathlib import Path

from daemons import CKPTD, until

PROGRAMS = ("munged", "slurmctld", "slurmd", "sbatch", "ip", "unshare", "nsenter")
NODES = ("n1", "n2")
SCRIPT = Path(__file__).parents[2] / "deploy/train.sbatch"

_CONFIG = """
ClusterName=test
SlurmctldHost=control(127.0.0.1)
SlurmUser=root
AuthInfo=socket={top}/munge.socket
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
StateSaveLocation={top}/state
SlurmdSpoolDir={top}/%n
SlurmctldPidFile={top}/control.pid
SlurmdPidFile={top}/%n.pid
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
MailProg=/bin/true
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SlurmdParameters=config_overrides
SchedulerParameters=batch_sched_delay=0,sched_interval=1
MessageTimeout=60
ReturnToService=2
NodeName=n1 NodeAddr=127.0.0.1 Port=7001 CPUs=4
NodeName=n2 NodeAddr=127.0.0.1 Port=7002 CPUs=4
PartitionName=all Nodes=n1,n2 Default=YES State=UP
"""


class Slurm(contextlib.ExitStack):
    """Jobs run in `work`, and have their output there."""

    def __init__(self, work):
        super().__init__()
        self.work = work

    def start(self):
        # munged wants a folder that all can reach, which pytest's are not.
        self._top = top = Path(self.enter_context(tempfile.TemporaryDirectory()))
        top.chmod(0o755)
        self.callback(self._show_logs)
        (top / "slurm.conf").write_text(_CONFIG.format(top=top))
        (top / "cgroup.conf").write_text("CgroupPlugin=cgroup/v1\n")
        (top / "hosts").write_text(f"127.0.0.1 localhost munge control {' '.join(NODES)}\n")
        (top / "key").touch(0o600)
        (top / "key").write_bytes(os.urandom(1024))
        (top / "ckptd").touch(0o755)
        (top / "ckptd").write_text(f'#!/bin/sh\nexec {shlex.join(CKPTD)} "$@"\n')
        theirs = ("SLURM", "SBATCH_", "SRUN_", "SCANCEL_", "SQUEUE_", "SINFO_")
        self._variables = {k: v for k, v in os.environ.items() if not k.startswith(theirs)} | {
            "SLURM_CONF": str(top / "slurm.conf"),
            "PATH": f"{top}:{os.environ['PATH']}",
            "CKPTD_MIN_FREE": "0",
        }
        self._make_network()
        files = "--socket=munge.socket --key-file=key --pid-file=munge.pid --seed-file=seed"
        self._serve("munge", f"munged --foreground {files.replace('=', f'={top}/')}")
        until((top / "munge.socket").exists)
        self._serve("control", "slurmctld -D -i")
        until(lambda: "Running as primary" in (top / "control.log").read_text())
        self._nodes = {node: self._serve(node, f"slurmd -D -N {node}") for node in NODES}
        until(lambda: self.run("sinfo", "--noheader", "--format=%T %D") == "idle 2")

    def _make_network(self):
        holder = subprocess.Popen(["unshare", "--net", "cat"], stdin=subprocess.PIPE)
        self.enter_context(holder)
        namespace = f"/proc/{holder.pid}/ns/net"
        until(lambda: os.readlink(namespace) != os.readlink("/proc/self/ns/net"))
        self._inside = ["nsenter", f"--net={namespace}"]
        self.run("ip", "link", "set", "lo", "up")
        # With 127.0.0.1 alone, getaddrinfo takes IPv4 to be unconfigured.
        self.run("ip", "address", "add", "127.0.0.2/8", "dev", "lo")

    def _serve(self, host, command):
        apart = ["unshare", "--uts", "--pid", "--mount-proc", "--kill-child"]
        script = f"hostname {host} && mount --bind hosts /etc/hosts && {command} & wait"
        with (self._top / f"{host}.log").open("w") as log:
            process = subprocess.Popen(
                [*self._inside, *apart, "bash", "-c", script],
                cwd=self._top,
                env=self._variables,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
            )
        self.enter_context(process)
        self.callback(process.kill)
        return process

    def _show_logs(self):
        for log in (*self._top.glob("*.log"), *self.work.glob("slurm-*.out")):
            print(f"--- {log.name}\n{log.read_text()}")

    def run(self, *command, **variables):
        done = subprocess.run(
            [*self._inside, *command],
            cwd=self.work,
            env=self._variables | variables,
            capture_output=True,
            text=True,
            timeout=120,
        )
        assert done.returncode == 0, done.stderr
        return done.stdout.strip()

    def submit(self, *arguments, **variables):
        return self.run("sbatch", "--parsable", "--output=slurm-%A.out", *arguments, **variables)

    def field(self, job, name):
        """One of `squeue --Format`'s."""
        return self.run("squeue", "--noheader", "--states=all", "-j", job, f"--Format={name}:99")

    def update(self, job, *settings):
        self.run("scontrol", "update", "job", job, *settings)

    def settled(self, job):
        """Wait until the job has left its nodes, and return its state."""

        def state():
            found = self.field(job, "State")
            is_new = found == "PENDING" and self.field(job, "RestartCnt") == "0"
            return None if is_new or found in ("RUNNING", "SIGNALING", "COMPLETING") else found

        return until(state, 120)

    def hurry(self, job):
        """Start a requeued job, which Slurm would hold back for two minutes."""
        # A node refuses a credential that was made in the second in which it revoked the last.
        self.update(job, "StartTime=now+2")
        until(lambda: self.field(job, "State") != "PENDING")

    def lose(self, node):
        """Kill all that runs on a node, and tell the controller."""
        self._nodes[node].kill()
        self.run("scontrol", "update", f"node={node}", "state=down", "reason=lost")

    def output(self, job):
        return (self.work / f"slurm-{job}.out").read_text()
