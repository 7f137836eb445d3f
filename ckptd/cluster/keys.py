"""The keys in etcd, below the prefix. A key whose second part is a node's id is that node's."""

import os

from blake3 import blake3

from ckptd.layouts.checkpoint import Checkpoint
from ckptd.store.marks import Mark
from ckptd.store.record import Record


def _digest(text: str) -> str:
    return blake3(os.fsencode(text)).hexdigest(12)


def node(node: str) -> str:
    return f"nodes/{node}"


def save(node: str, record: Record) -> str:
    return f"saves/{node}/{_digest(record.name + record.version)}"


def mark(mark: Mark) -> str:
    return f"marks/{_digest(mark.key)}"


def claim(checkpoint: Checkpoint) -> str:
    return f"claims/{_digest(f'{checkpoint.name} {checkpoint.stamp.identity}')}"


def pull(node: str, version: str) -> str:
    return f"pulls/{node}/{version}"


def writing(node: str, name: str) -> str:
    return f"writing/{node}/{_digest(name)}"
