"""The keys in etcd, below the prefix. A key whose second part is a node's id is that node's.

Every node hears of the keys that sort before `~`, so a save may make only a few of those. What each
node has to say of it goes to the one node that needs to know, under `~NODE/`.
"""

import os

from blake3 import blake3

from ckptd.cluster.etcd import Span
from ckptd.layouts.checkpoint import Checkpoint
from ckptd.store.catalog import Interest
from ckptd.store.marks import Mark
from ckptd.store.record import Record

PUBLIC = Span("", "~")
SAVES = Span("saves/", "saves0")
FLEET = Span("~fleet/", "~fleet0")
INTERESTS = Span("~interests/", "~interests0")


def inbox(node: str) -> Span:
    return Span(f"~{node}/", f"~{node}0")


def is_public(key: str) -> bool:
    return not key.startswith("~")


def addressed(key: str, recipient: str) -> str:
    """Return a node's key as it is spelt for the inbox of one other node."""
    kind, sender, rest = key.split("/", 2)
    return f"~{recipient}/{sender}/{kind}/{rest}"


def parse(key: str) -> tuple[str, str]:
    """Return a key's kind and its second part, whether or not it is addressed."""
    first, second, third, *_ = *key.split("/"), "", ""
    return first if is_public(key) else third, second


def unheard(key: str) -> str:
    """Return a claim's key as it is spelt where no node watches."""
    return f"~{key}"


def _digest(text: str) -> str:
    return blake3(os.fsencode(text)).hexdigest(12)


def node(node: str) -> str:
    return f"nodes/{node}"


def marker(node: str) -> str:
    return f"markers/{node}"


def last_known(node: str, run: str) -> str:
    """Return the key of a run's state. It is in the node's own inbox, so no other hears of it."""
    return last_knowns(node).start + _digest(run)


def last_knowns(node: str) -> Span:
    start = addressed(f"runs/{node}/", node)
    return Span(start, f"{start[:-1]}0")


def save(node: str, record: Record) -> str:
    return f"saves/{node}/{_digest(record.name + record.version)}"


def mark(mark: Mark) -> str:
    return f"marks/{_digest(mark.key)}"


def claim(checkpoint: Checkpoint) -> str:
    return f"claims/{_digest(f'{checkpoint.name} {checkpoint.stamp.identity}')}"


def evaluation(evaluator: str, record: Record) -> str:
    """Return the claim on a save. A file that is added to the save makes no other."""
    return f"claims/{_digest(f'{evaluator} {record.name} {record.rank.moment_ns}')}"


def interest(node: str, interest: Interest) -> str:
    return f"{INTERESTS.start}{node}/{_digest(repr(interest))}"


def gatherer(name: str) -> str:
    return unheard(f"gathers/{_digest(name)}")


def question(node: str, name: str) -> str:
    return f"asks/{node}/{_digest(name)}"


def writing(node: str, name: str) -> str:
    return f"writing/{node}/{_digest(name)}"


def run_name(name: str) -> str:
    return unheard(f"names/{_digest(name)}")


def resumes(name: str) -> Span:
    """Return the keys by which the nodes of a run's job agree on a save."""
    start = unheard(f"resumes/{_digest(name)}")
    return Span(f"{start}/", f"{start}0")


def follower(id: str) -> str:
    return f"{FLEET.start}followers/{id}"


def halt(id: str) -> str:
    return f"{FLEET.start}halts/{id}"
