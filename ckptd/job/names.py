"""Whose a run's name is, in a store, a bucket and a cluster.

A run is named after its directory by default, and many directories are called `out`. So before its
daemon starts, a job looks in each of those places for a *claim* on the name, and leaves one if
there is none. It takes that back if it ends with no save. A claim is this directory's own if

1. it has the id that the store holds for the directory, even after the two were moved on one host;
2. the same job made it, at the same path or with a --job under --node-local; or
3. it has the same path, and either the same host or a save that the directory holds too.

Releases that made no claims have left saves without one. Those are the directory's own if it, or
its store, has one of them. A job with --name is never refused: the user has said which run it is.

`serve` has no job, and no end at which to take a claim back. See `require_own_name` for its part.
"""

from __future__ import annotations

import contextlib
import json
import os
import socket
import uuid
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from blake3 import blake3

from ckptd.job.plan import Plan
from ckptd.layouts.candidates import STORE_SUFFIX
from ckptd.store import disk
from ckptd.store.record import Record
from ckptd.system import places
from ckptd.system.durable import new_file
from ckptd.types.errors import CkptdError, reason
from ckptd.verify.offline import Checker
from ckptd.watch.root import Root

if TYPE_CHECKING:  # a job without peers imports no network library
    from ckptd.cluster.etcd import EtcdSettings

_TRIES = 3
_BUCKET_SECONDS = 3
_MOST_READ = 3  # saves, to find one with the bytes of an upload


class Claim(NamedTuple):
    """The directory that has a name, and the last job that ran there."""

    id: str
    directory: str  # its real path
    host: str = ""
    job: str = ""

    def encode(self) -> bytes:
        return json.dumps(self._asdict()).encode()

    @classmethod
    def decode(cls, data: bytes | None) -> Claim | None:
        """A damaged claim counts as none, so the saves under the name decide."""
        with contextlib.suppress(ValueError, TypeError, KeyError):
            content = json.loads(data or b"")
            return cls(*(str(content[field]) for field in cls._fields))
        return None


class Place:
    """A store, bucket or cluster, as far as it concerns one name. Every method blocks."""

    label: str

    def read(self) -> Claim | None:
        raise NotImplementedError

    def write(self, claim: Claim) -> bool:
        """Returns False if the last `read` found no claim, and another has been made since."""
        raise NotImplementedError

    def delete(self) -> None:
        raise NotImplementedError

    def saves(self) -> list[Record]:
        raise NotImplementedError


class InStore(Place):
    def __init__(self, store: Path, name: str) -> None:
        self.label, self._store, self._name = f"the store {store}", store, name
        self._path, self._is_new = store / "names" / f"{_digest(name)}.json", False

    def read(self) -> Claim | None:
        with contextlib.suppress(OSError):
            self._is_new = not self._path.exists()
            if claim := Claim.decode(self._path.read_bytes()):
                return claim
        watched = disk.read_watched(self._store).get(self._name)
        return Claim("", places.real(watched.directory)) if watched and self.saves() else None

    def write(self, claim: Claim) -> bool:
        scratch = self._path.with_suffix(f".{uuid.uuid4().hex}")
        try:
            self._path.parent.mkdir(parents=True, exist_ok=True)
            if self._is_new:
                self._path.touch(exist_ok=False)
            with new_file(scratch, self._path) as file:
                file.write(claim.encode())
        except FileExistsError:
            return not self._path.exists()
        except OSError:  # a store that is full or cannot be opened holds up no training
            pass
        return True

    def delete(self) -> None:
        self._path.unlink(missing_ok=True)

    def saves(self) -> list[Record]:
        records = disk.read_all(self._store, "verdicts", Record.decode)[0]
        return [record for record in _under(self._name, records) if not record.is_foreign]


class InBucket(Place):
    def __init__(self, url: str, name: str) -> None:
        from ckptd.cluster.bucket import OWN, Bucket

        self.label, self._bucket, self._name = url, Bucket(url), name
        self._key, self._is_new = f"{OWN}/names/{_digest(name)}.json", False

    def read(self) -> Claim | None:
        self._bucket.is_ckptds()  # refuses a later format
        self._is_new = (data := self._bucket.get(self._key)) is None
        return Claim.decode(data)

    def write(self, claim: Claim) -> bool:
        if self._is_new:
            return self._bucket.put_new(self._key, claim.encode())
        self._bucket.put(self._key, claim.encode())
        return True

    def delete(self) -> None:
        self._bucket.delete([self._key])

    def saves(self) -> list[Record]:
        return _under(self._name, self._bucket.records_near(self._name))


class InCluster(Place):
    label = "the cluster"

    def __init__(self, settings: EtcdSettings, name: str) -> None:
        from ckptd.cluster import etcd_keys, keys

        self._etcd, self._name = etcd_keys.EtcdKeys(settings), name
        self._key, self._is_new = keys.run_name(name), False

    def read(self) -> Claim | None:
        self._is_new = (entry := self._etcd.get(self._key)) is None
        return Claim.decode(entry.value if entry else None)

    def write(self, claim: Claim) -> bool:
        since = 0 if self._is_new else None
        return self._etcd.put(self._key, claim.encode(), unchanged_since=since)

    def delete(self) -> None:
        self._etcd.put(self._key, None)

    def saves(self) -> list[Record]:
        from ckptd.cluster import keys

        records = []
        for entry in self._etcd.within(keys.SAVES):
            with contextlib.suppress(ValueError):
                records.append(Record.decode(entry.value or b""))
        return _under(self._name, records)


@dataclass(eq=False)
class RunName:
    """Owns the claims that this process has made. Main thread only."""

    _plan: Plan
    _checker: Checker
    _note: Callable[[str], None]
    _root: str = ""  # by default the run's own. A linked folder of saves has another name

    def __post_init__(self) -> None:
        self._name = self._root or self._plan.run_name
        self._top = os.path.realpath(self._plan.roots[self._name])
        self._store = InStore(self._plan.store, self._name)
        self._made: list[Place] = []

    @cached_property
    def _shared(self) -> list[Place]:
        plan = self._plan
        clusters = [InCluster(plan.etcd, self._name)] if plan.etcd else []
        return [*clusters, *([InBucket(plan.remote, self._name)] if plan.remote else [])]

    def claim(self) -> None:
        """Raises if the name is another directory's, or if a place cannot be asked."""
        for _ in range(_TRIES):
            claim, found = self._survey()
            if all(self._write(place, claim, is_new) for place, is_new in found.items()):
                return
        raise CkptdError(f"Other jobs keep claiming the name {self._name}. Choose a --name.")

    def release(self) -> None:
        """Take back the claims that this process made, if nothing was saved under the name."""
        with contextlib.suppress(CkptdError, OSError):
            if self._made and not any(place.saves() for place in (self._store, *self._shared)):
                for place in self._made:
                    place.delete()

    def _survey(self) -> tuple[Claim, dict[Place, bool]]:
        """Return the claim to make, and the places that are to have it, each with if it is new."""
        stored = self._store.read()
        known = stored if stored and self._has_followed(stored) else None
        found = {place: self._ask(place, known) for place in self._shared}
        found[self._store] = (
            stored,
            bool(known or not stored or self._has_own_store or self._is_own(self._store, stored)),
        )
        for place, (claim, is_own) in found.items():
            if not (is_own or self._plan.name):
                raise CkptdError(self._refusal(place, claim))
            if not is_own and self._holds_one_of(place.saves()):  # so that it need be said once
                found[place] = claim, True
        own = {place: claim for place, (claim, is_own) in found.items() if is_own}
        if not known and self._store in own:
            own[self._store] = None  # a copy of a store must not pass for the original
        id = next((claim.id for claim in own.values() if claim and claim.id), uuid.uuid4().hex)
        claim = Claim(id, self._top, socket.gethostname(), self._plan.job)
        return claim, {place: found[place][0] is None for place in own}

    def _ask(self, place: Place, known: Claim | None) -> tuple[Claim | None, bool]:
        """Return a bucket's or a cluster's claim, and whether this directory may have the name."""
        try:
            if claim := place.read():
                return claim, self._has_id_of(known, claim) or self._is_own(place, claim)
            if not (saves := place.saves()):
                return None, True
        except (CkptdError, OSError) as error:
            raise CkptdError(
                f"A newer save or a rejection may be out of reach. {reason(error).rstrip('.')}. "
                "Start the job again later, or without --remote and --etcd to go by what is here."
            ) from None
        judged = {
            mark for record in (self._store.saves() if known else ()) for mark in _ids(record)
        }
        return None, any(judged & _ids(record) for record in saves) or self._holds_one_of(saves)

    def _has_id_of(self, known: Claim | None, claim: Claim) -> bool:
        """A copy of a directory has its id too. On another host it cannot be told from a move."""
        if not (known and claim.id == known.id):
            return False
        if self._plan.is_node_local or os.path.realpath(claim.directory) == self._top:
            return True
        is_near = claim.host == socket.gethostname() or claim.job == self._plan.job
        return is_near and claim.directory == known.directory

    def _is_own(self, place: Place, claim: Claim) -> bool:
        is_here = os.path.realpath(claim.directory) == self._top
        # One Slurm job may hold a whole sweep, so only a --job joins different paths.
        may_differ = self._plan.is_node_local and self._plan.requeues is None
        if claim.job == self._plan.job and (is_here or may_differ):
            return True
        return is_here and (claim.host == socket.gethostname() or self._holds_one_of(place.saves()))

    @property
    def _has_own_store(self) -> bool:
        return self._plan.store.is_relative_to(
            os.path.realpath(self._plan.directory) + STORE_SUFFIX
        )

    def _has_followed(self, stored: Claim) -> bool:
        return _has_followed(
            stored,
            self._top,
            lambda: self._has_own_store or self._holds_one_of(self._store.saves()),
        )

    def _holds_one_of(self, saves: Sequence[Record]) -> bool:
        return _holds_one_of(Root(self._name, self._top), saves, self._checker)

    def _write(self, place: Place, claim: Claim, is_new: bool) -> bool:
        try:
            is_written = place.write(claim)
        except CkptdError as error:  # a job may have the right to read and no more
            self._note(f"The name {self._name} could not be claimed in {place.label}. {error}")
            return True
        if is_written and is_new:
            self._made.append(place)
        return is_written

    def _refusal(self, place: Place, claim: Claim | None) -> str:
        whose = "saves that this directory does not have"
        if claim:
            whose = f"{claim.directory} on {claim.host}" if claim.host else claim.directory
        text = (
            f"In {place.label}, the name {self._name} belongs to {whose}. Give this run its own "
            f"with --name NAME. If it is that same run, say so with --name {self._plan.run_name}."
        )
        if claim and claim.job and self._plan.is_node_local:
            text += f" If this is a node of job {claim.job}, give it that --job."
        return text


def require_own_name(root: Root, store: Path, remote: str | None, checker: Checker) -> None:
    """Raise if `serve` would mix a directory's saves with another's that has the same name.

    The store records what it watches, so only a bucket gets a claim. A daemon must check saves
    during an outage too, so a bucket that does not answer is not waited for.
    """
    top = Root(root.name, places.real(root.path))

    def refusal(place: Place, claim: Claim | None) -> str | None:
        def has_moved() -> bool:  # a store of format 1 could be taken to any directory
            is_old = isinstance(place, InStore) and _is_of_format_1(store)
            return is_old or _holds_one_of(top, place.saves(), checker)

        if claim is None or _has_followed(claim, top.path, has_moved) or not place.saves():
            return None
        return (
            f"In {place.label}, the name {root.name} belongs to {claim.directory}. Give this "
            f"directory its own, as in NAME={root.path}. If it is that same one, say so with "
            f"{root.name}={root.path}."
        )

    def ask_bucket(url: str) -> str | None:
        bucket = InBucket(url, root.name)
        why = refusal(bucket, claim := bucket.read())
        if not why and (claim is None or claim.directory != top.path):
            bucket.write(Claim(uuid.uuid4().hex, top.path, socket.gethostname()))
        return why

    why = refusal(here := InStore(store, root.name), here.read())
    if remote and not why:
        with contextlib.suppress(CkptdError, OSError):
            why = ThreadPoolExecutor(1).submit(ask_bucket, remote).result(_BUCKET_SECONDS)
    if why:
        raise CkptdError(why)


def _is_of_format_1(store: Path) -> bool:
    return (store / "format").exists() and disk.format_of(store) != disk.FORMAT


def _has_followed(claim: Claim, top: str, has_its_saves: Callable[[], bool]) -> bool:
    """Whether a claim is of the directory at `top`, where it is now or before a move."""
    if places.real(claim.directory) == top:
        return True
    return not os.path.lexists(claim.directory) and has_its_saves()


def _holds_one_of(root: Root, saves: Sequence[Record], checker: Checker) -> bool:
    """Whether a directory has one of these saves: with its size and time, or its bytes."""
    if not (saves and (root.is_prefix or os.path.isdir(root.path))):
        return False
    found = checker.find(root.path, lambda _: None).checkpoints
    by_name = {root.name + each.name.removeprefix(root.path): each for each in found}
    pairs = [
        (record, save)
        for record in sorted(saves, key=lambda record: record.rank, reverse=True)
        if (save := by_name.get(record.name)) and save.stamp.size_bytes == record.stamp.size_bytes
    ]
    return any(record.stamp.mtime_ns == save.stamp.mtime_ns for record, save in pairs) or any(
        checker.examine(save.path, listed=save, versioned=True).report.version == record.save
        for record, save in pairs[:_MOST_READ]
    )


def _digest(name: str) -> str:
    return blake3(os.fsencode(name)).hexdigest(12)


def _under(name: str, records: Sequence[Record]) -> list[Record]:
    return [record for record in records if record.name.partition("/")[0] == name]


def _ids(record: Record) -> set[tuple[str, str]]:
    """What a verdict has in common with each other one on its save, or on a share of that."""
    return {(record.name, each) for each in (record.save, *record.shares)}
