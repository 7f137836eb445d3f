"""Whose a run's name is, in a store, a bucket and a cluster.

A run is named after its directory by default, and many directories are called `out`. So before its
daemon starts, a job looks in each of those places for a *claim* on the name, and leaves one if
there is none. It takes that back if it ends with no save. A claim is this directory's own if

1. it has the id that the store holds for the directory, even after the two were moved on one host;
2. the same job made it, at the same path or with a --job under --node-local; or
3. it has the same path, and either the same host or a save that the directory holds too.

Releases that made no claims have left saves without one. Those are the directory's own if it, or
its store, has one of them. A job with --name is never refused: the user has said which run it is.

`serve` has no job, and no end at which to take a claim back. See `WatchedName` for its part.
"""

from __future__ import annotations

import contextlib
import json
import os
import socket
import threading
import time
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
from ckptd.layouts.checkpoint import Checkpoint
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
_REFUSED_SECONDS = 15  # before the bucket is searched again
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


@dataclass(eq=False)
class WatchedName:
    """The name of a directory that `serve` watches. Every method blocks, on any thread.

    The store records what it watches, so it gets no claim. A bucket gets one before the first
    upload. The nodes of a cluster share that claim, by a copy of it in etcd.
    """

    _root: Root
    _store: Path
    _remote: str | None
    _etcd: EtcdSettings | None
    _checker: Checker
    _is_given: bool = False  # as NAME=DIR, so the user has said whose it is

    def __post_init__(self) -> None:
        self._top = Root(self._root.name, places.real(self._root.path))
        self._here = InStore(self._store, self._root.name)
        self._is_settled = False
        self._refused = 0.0, ""  # until when, and why
        self._lock = threading.Lock()

    def require_own(self) -> None:
        """Refuse to start with another directory's name.

        Saves must be judged in an outage too, so the bucket is not waited for. The uploads ask it
        again before they use the name.
        """
        if self._is_given:
            return
        why, claim = "", self._here.read()
        if claim and not self._has_followed(claim, self._here) and self._here.saves():
            why = self._refusal(self._here, claim)
        elif self._remote:
            with contextlib.suppress(CkptdError, OSError):
                why = ThreadPoolExecutor(1).submit(self.objection, False).result(_BUCKET_SECONDS)
        if why:
            raise CkptdError(why)

    def objection(self, to_write: bool) -> str:
        """Say why the name is another's in the bucket, if it is. Raises if that cannot be told."""
        if self._is_settled or (self._is_given and not to_write):
            return ""
        with self._lock:
            if time.monotonic() > self._refused[0]:
                why = self._ask(to_write)
                self._refused = time.monotonic() + _REFUSED_SECONDS * bool(why), why
            return self._refused[1]

    def _ask(self, to_write: bool) -> str:
        bucket = InBucket(self._remote or "", self._top.name)
        claim = bucket.read()
        saves = [] if claim or self._is_given else bucket.saves()
        if not (claim or saves or to_write):
            return ""
        cluster = InCluster(self._etcd, self._top.name) if self._etcd else None
        agreed, outage = None, None
        try:
            agreed = cluster.read() if cluster else None
        except CkptdError as error:
            cluster, outage = None, error
        is_agreed = bool(claim and agreed and claim.id == agreed.id)
        is_here = bool(claim and not is_agreed and self._has_followed(claim, bucket))
        if not (is_agreed or is_here or self._is_given or self._has_made(claim, bucket, cluster)):
            if outage:
                raise outage
            return self._refusal(bucket, claim)
        known = claim or agreed
        own = Claim(known.id if known else uuid.uuid4().hex, self._top.path, socket.gethostname())
        if cluster and not is_agreed and (is_here or not (claim and self._is_given)):
            with contextlib.suppress(CkptdError):  # first, so that no peer is ever refused
                if not cluster.write(claim or own):
                    return self._ask(to_write)
                is_agreed = True
        if claim is None or (is_here and claim.directory != own.directory):
            try:
                if not bucket.write(own) and bucket.read():
                    return self._ask(to_write)
            except CkptdError:  # it may have the right to read and no more
                if to_write:
                    raise
                return ""
        self._is_settled = is_agreed or self._is_given or not self._etcd
        return ""

    def _has_made(self, claim: Claim | None, bucket: Place, cluster: Place | None) -> bool:
        """Whether the uploads show the name to be this directory's, where no claim does.

        An earlier release has left none in the bucket, and a wiped etcd has lost its copy.
        """
        if claim and not cluster:
            return False
        uploads = bucket.saves()
        verdicts = [*self._here.saves(), *(cluster.saves() if cluster else ())]
        judged = {each for record in verdicts if not record.is_foreign for each in _ids(record)}
        if any(judged & _ids(record) for record in uploads):
            return True
        return claim is None and (
            not (uploads and _found(self._top, self._checker))
            or _holds_one_of(self._top, uploads, self._checker)
        )

    def _has_followed(self, claim: Claim, place: Place) -> bool:
        def has_moved() -> bool:  # a store of format 1 could be taken to any directory
            is_old = place is self._here and _is_of_format_1(self._store)
            return is_old or _holds_one_of(self._top, place.saves(), self._checker)

        return _has_followed(claim, self._top.path, has_moved)

    def _refusal(self, place: Place, claim: Claim | None) -> str:
        name, path = self._root.name, self._root.path
        whose = claim.directory if claim else "saves that this directory does not have"
        return (
            f"In {place.label}, the name {name} belongs to {whose}. Give this directory its own, "
            f"as in NAME={path}. If it is that same one, say so with {name}={path}."
        )


def _is_of_format_1(store: Path) -> bool:
    return (store / "format").exists() and disk.format_of(store) != disk.FORMAT


def _has_followed(claim: Claim, top: str, has_its_saves: Callable[[], bool]) -> bool:
    """Whether a claim is of the directory at `top`, where it is now or before a move."""
    if places.real(claim.directory) == top:
        return True
    return not os.path.lexists(claim.directory) and has_its_saves()


def _found(root: Root, checker: Checker) -> Sequence[Checkpoint]:
    is_there = root.is_prefix or os.path.isdir(root.path)
    return checker.find(root.path, lambda _: None).checkpoints if is_there else ()


def _holds_one_of(root: Root, saves: Sequence[Record], checker: Checker) -> bool:
    """Whether a directory has one of these saves: with its size and time, or its bytes."""
    found = _found(root, checker) if saves else ()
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
