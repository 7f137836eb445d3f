"""Followers as protobuf messages, and back. Whatever is decoded is short and printable."""

import re

from ckptd.types.fleet import LONGEST_GROUP, FollowerStatus, Heartbeat, State
from ckptd.types.text import printable, shorten
from ckptd.v1 import fleet_pb2 as pb
from ckptd.v1 import wire
from ckptd.v1.status import BadRequest

_STATES = {pb.FollowerState.Value(f"FOLLOWER_STATE_{state.name}"): state for state in State}
_LONGEST = {
    "host": 255,
    "dest": 500,
    "ref": 500,
    "group": LONGEST_GROUP,
    "name": 500,
    "version": 64,
    "wanted": 64,
    "error": 800,
}
_ID = re.compile(r"[0-9a-f]{32}")


def encode_status(status: FollowerStatus) -> pb.Follower:
    texts = {key: wire.escape(_tame(getattr(status, key), key)) for key in _LONGEST}
    return pb.Follower(state=f"FOLLOWER_STATE_{status.state.name}", at_once=status.at_once, **texts)


def decode_status(message: pb.Follower) -> FollowerStatus:
    """Read a follower's status.

    An unknown state, of a later release, counts as holding a turn, which is the safe side.
    """
    texts = {key: _read(getattr(message, key), key) for key in _LONGEST}
    state = _STATES.get(message.state, State.RELOADING)
    return FollowerStatus(state=state, at_once=max(1, message.at_once), **texts)


def encode_heartbeat(beat: Heartbeat) -> pb.HeartbeatRequest:
    return pb.HeartbeatRequest(
        id=beat.id,
        serial=beat.serial,
        follower=encode_status(beat.status),
        superseded=beat.superseded,
        is_leaving=beat.is_leaving,
    )


def decode_heartbeat(message: pb.HeartbeatRequest) -> Heartbeat:
    if not _ID.fullmatch(message.id):
        raise BadRequest("A follower's id is 32 lowercase hex digits.")
    if not message.follower.state:
        raise BadRequest("A follower must give its state.")
    status, superseded = decode_status(message.follower), _read(message.superseded, "version")
    return Heartbeat(message.id, message.serial, status, superseded, message.is_leaving)


def _read(escaped: str, key: str) -> str:
    return _tame(wire.unescape(escaped[: 4 * _LONGEST[key]]), key)  # `\x5c` is one character


def _tame(text: str, key: str) -> str:
    return shorten(printable(text), _LONGEST[key])
