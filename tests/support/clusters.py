"""Saving to one daemon of a cluster, and asking another what it has."""

from saves import save, weights

import ckptd


def judged(daemon, step, rows=64, leaf="step-{}.pt"):
    path = save({"step": step, **weights(step, rows)}, daemon.runs / "a" / leaf.format(step))
    return daemon.client.wait(path)


def step_at(daemon, ref="runs/a"):
    try:
        return daemon.client.load(ref, select="step")
    except ckptd.CkptdError:
        return None


def holds(daemon, report):
    return (daemon.store / "mirrors" / report.version).exists()
