from google.protobuf.internal import enum_type_wrapper as _enum_type_wrapper
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class FollowerState(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    FOLLOWER_STATE_UNSPECIFIED: _ClassVar[FollowerState]
    FOLLOWER_STATE_WAITING: _ClassVar[FollowerState]
    FOLLOWER_STATE_FETCHING: _ClassVar[FollowerState]
    FOLLOWER_STATE_QUEUED: _ClassVar[FollowerState]
    FOLLOWER_STATE_GATING: _ClassVar[FollowerState]
    FOLLOWER_STATE_RELOADING: _ClassVar[FollowerState]
    FOLLOWER_STATE_CURRENT: _ClassVar[FollowerState]
    FOLLOWER_STATE_RETRYING: _ClassVar[FollowerState]
    FOLLOWER_STATE_NEEDS_RESTART: _ClassVar[FollowerState]
    FOLLOWER_STATE_FAILED: _ClassVar[FollowerState]
    FOLLOWER_STATE_HALTED: _ClassVar[FollowerState]
FOLLOWER_STATE_UNSPECIFIED: FollowerState
FOLLOWER_STATE_WAITING: FollowerState
FOLLOWER_STATE_FETCHING: FollowerState
FOLLOWER_STATE_QUEUED: FollowerState
FOLLOWER_STATE_GATING: FollowerState
FOLLOWER_STATE_RELOADING: FollowerState
FOLLOWER_STATE_CURRENT: FollowerState
FOLLOWER_STATE_RETRYING: FollowerState
FOLLOWER_STATE_NEEDS_RESTART: FollowerState
FOLLOWER_STATE_FAILED: FollowerState
FOLLOWER_STATE_HALTED: FollowerState

class Follower(_message.Message):
    __slots__ = ("host", "dest", "ref", "group", "at_once", "state", "name", "version", "wanted", "error")
    HOST_FIELD_NUMBER: _ClassVar[int]
    DEST_FIELD_NUMBER: _ClassVar[int]
    REF_FIELD_NUMBER: _ClassVar[int]
    GROUP_FIELD_NUMBER: _ClassVar[int]
    AT_ONCE_FIELD_NUMBER: _ClassVar[int]
    STATE_FIELD_NUMBER: _ClassVar[int]
    NAME_FIELD_NUMBER: _ClassVar[int]
    VERSION_FIELD_NUMBER: _ClassVar[int]
    WANTED_FIELD_NUMBER: _ClassVar[int]
    ERROR_FIELD_NUMBER: _ClassVar[int]
    host: str
    dest: str
    ref: str
    group: str
    at_once: int
    state: FollowerState
    name: str
    version: str
    wanted: str
    error: str
    def __init__(self, host: _Optional[str] = ..., dest: _Optional[str] = ..., ref: _Optional[str] = ..., group: _Optional[str] = ..., at_once: _Optional[int] = ..., state: _Optional[_Union[FollowerState, str]] = ..., name: _Optional[str] = ..., version: _Optional[str] = ..., wanted: _Optional[str] = ..., error: _Optional[str] = ...) -> None: ...

class HeartbeatRequest(_message.Message):
    __slots__ = ("id", "serial", "follower", "superseded", "is_leaving")
    ID_FIELD_NUMBER: _ClassVar[int]
    SERIAL_FIELD_NUMBER: _ClassVar[int]
    FOLLOWER_FIELD_NUMBER: _ClassVar[int]
    SUPERSEDED_FIELD_NUMBER: _ClassVar[int]
    IS_LEAVING_FIELD_NUMBER: _ClassVar[int]
    id: str
    serial: int
    follower: Follower
    superseded: str
    is_leaving: bool
    def __init__(self, id: _Optional[str] = ..., serial: _Optional[int] = ..., follower: _Optional[_Union[Follower, _Mapping]] = ..., superseded: _Optional[str] = ..., is_leaving: bool = ...) -> None: ...

class HeartbeatResponse(_message.Message):
    __slots__ = ("may_go", "halted_by", "again_seconds")
    MAY_GO_FIELD_NUMBER: _ClassVar[int]
    HALTED_BY_FIELD_NUMBER: _ClassVar[int]
    AGAIN_SECONDS_FIELD_NUMBER: _ClassVar[int]
    may_go: bool
    halted_by: str
    again_seconds: float
    def __init__(self, may_go: bool = ..., halted_by: _Optional[str] = ..., again_seconds: _Optional[float] = ...) -> None: ...

class ListFollowersRequest(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class ListFollowersResponse(_message.Message):
    __slots__ = ("follower",)
    FOLLOWER_FIELD_NUMBER: _ClassVar[int]
    follower: Follower
    def __init__(self, follower: _Optional[_Union[Follower, _Mapping]] = ...) -> None: ...
