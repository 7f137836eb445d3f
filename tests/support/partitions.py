"""Three daemons in network namespaces of their own, under seeded faults.

It runs inside a namespace that holds only their bridge, etcd and the clients.
Arguments: a directory, a seed and the number of rounds.
"""

import contextlib
import os
import random
import shutil
import subprocess
import sys
import threading
from pathlib import Path

from daemons import Daemon, until
from loaders import assert_same
from saves import save, weights
from services import Etcd

import ckptd

ROWS, KEPT = 2500, 2


def ip(words, prefix=()):
    subprocess.run([*prefix, "ip", *words.split()], check=True)


class Machine:
    def __init__(self, number, top, etcd, stack):
        self.top, self.link, self.address = top / str(number), f"v{number}", f"10.9.0.{number}"
        self.flags = [*etcd.flags, "--insecure", "--replicas", 2, "--keep-last", KEPT]
        holder = stack.enter_context(
            subprocess.Popen(["unshare", "-n", "cat"], stdin=subprocess.PIPE)
        )
        until(lambda: os.readlink(f"/proc/{holder.pid}/ns/net") != os.readlink("/proc/self/ns/net"))
        self.inside = ["nsenter", "-t", str(holder.pid), "-n"]
        ip(f"link add {self.link} type veth peer name eth0 netns {holder.pid}")
        ip(f"link set {self.link} master br0 up")
        for words in (f"addr add {self.address}/24 dev eth0", "link set eth0 up", "link set lo up"):
            ip(words, self.inside)
        self.start()
        stack.callback(lambda: self.daemon.kill())

    def start(self):
        (self.top / "runs").mkdir(parents=True, exist_ok=True)
        flags = [*self.flags, "--http", f"{self.address}:7421"]
        self.daemon = Daemon(self.top, *flags, grpc=f"{self.address}:7420", prefix=self.inside)

    @contextlib.contextmanager
    def killed(self, *, with_its_disk=False):
        self.daemon.kill()
        if with_its_disk:
            shutil.rmtree(self.top)
        yield
        self.start()

    @contextlib.contextmanager
    def cut_off(self):
        ip(f"link set {self.link} nomaster")
        yield
        ip(f"link set {self.link} master br0")


def main(top, seed, rounds, stack):
    for words in (
        "link set lo up",
        "link add br0 type bridge",
        "addr add 10.9.0.254/24 dev br0",
        "link set br0 up",
    ):
        ip(words)
    etcd, chance = stack.enter_context(Etcd(top / "etcd", host="10.9.0.254")), random.Random(seed)
    machines = [Machine(number, top, etcd, stack) for number in (1, 2, 3)]
    client = stack.enter_context(
        ckptd.Client(",".join(m.daemon.grpc for m in machines), local=False)
    )
    saved, watched, wrong = [], [], []

    def train_on(machine):
        step = len(saved)
        path = save(weights(step, ROWS), machine.top / f"runs/a/step-{step}.pt")
        saved.append(until(lambda: attempt(lambda: machine.daemon.client.wait(path))))
        path.unlink()

    def watch():
        for report in client.watch("runs/a"):
            watched.append(report.step)
            state = attempt(lambda report=report: client.load(f"{report.name}@{report.version}"))
            try:
                assert_same(state or weights(report.step, ROWS), weights(report.step, ROWS))
            except AssertionError:
                wrong.append(report.step)

    def is_healed():
        kept = {report.version for report in [saved[0], *saved[-KEPT:]]}
        return all(
            daemon.metric("cluster_nodes") == 3
            and (daemon.metric("etcd_up"), daemon.metric("under_replicated")) == (1, 0)
            and kept
            <= {report.version for report in attempt(daemon.client.ls) or () if report.mirrored}
            for daemon in (machine.daemon for machine in machines)
        ) and all(
            sum((m.daemon.store / "mirrors" / v).exists() for m in machines) >= 2 for v in kept
        )

    train_on(machines[0])
    client.tag("runs/a", "first")
    threading.Thread(target=watch, daemon=True).start()
    kinds = ["kill", "destroy", "partition", "pause etcd"]
    for kind in kinds + chance.choices(kinds, k=rounds - len(kinds)):
        until(is_healed, 180)
        victim, *others = chance.sample(machines, 3)
        print(kind, victim.address, flush=True)
        if kind != "destroy":
            train_on(chance.choice(machines))  # its copies are then under way
        faults = {"partition": victim.cut_off, "pause etcd": etcd.paused}
        with faults.get(kind, lambda v=victim, k=kind: v.killed(with_its_disk=k == "destroy"))():
            train_on(others[0])
            if kind in faults and chance.random() < 0.5:
                until(
                    lambda d=others[0].daemon: (
                        d.metric("cluster_nodes") < 3 or not d.metric("etcd_up")
                    )
                )
            train_on(others[1])
    until(is_healed, 180)
    for report in (saved[0], *saved[-KEPT:]):
        assert_same(client.load(f"runs/a@{report.version}"), weights(report.step, ROWS))
    until(lambda: watched[-1] == saved[-1].step, 120)
    assert not wrong and watched == sorted(set(watched)), (wrong, watched)


def attempt(call):
    """A fault may make a call fail, but never give a wrong answer."""
    try:
        return call()
    except ckptd.CkptdError:
        return None


if __name__ == "__main__":
    with contextlib.ExitStack() as stack:
        main(Path(sys.argv[1]), int(sys.argv[2]), int(sys.argv[3]), stack)
