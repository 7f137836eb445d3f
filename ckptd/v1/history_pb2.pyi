from ckptd.v1 import ckptd_pb2 as _ckptd_pb2
from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class RowsRequest(_message.Message):
    __slots__ = ("ref",)
    REF_FIELD_NUMBER: _ClassVar[int]
    ref: str
    def __init__(self, ref: _Optional[str] = ...) -> None: ...

class RowsResponse(_message.Message):
    __slots__ = ("name", "series", "version", "step", "status", "codes", "rejected", "bytes", "saved_at", "save_seconds", "weight_rms", "update_ratio", "layers", "scores", "failures")
    class ScoresEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: float
        def __init__(self, key: _Optional[str] = ..., value: _Optional[float] = ...) -> None: ...
    class FailuresEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: str
        def __init__(self, key: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...
    NAME_FIELD_NUMBER: _ClassVar[int]
    SERIES_FIELD_NUMBER: _ClassVar[int]
    VERSION_FIELD_NUMBER: _ClassVar[int]
    STEP_FIELD_NUMBER: _ClassVar[int]
    STATUS_FIELD_NUMBER: _ClassVar[int]
    CODES_FIELD_NUMBER: _ClassVar[int]
    REJECTED_FIELD_NUMBER: _ClassVar[int]
    BYTES_FIELD_NUMBER: _ClassVar[int]
    SAVED_AT_FIELD_NUMBER: _ClassVar[int]
    SAVE_SECONDS_FIELD_NUMBER: _ClassVar[int]
    WEIGHT_RMS_FIELD_NUMBER: _ClassVar[int]
    UPDATE_RATIO_FIELD_NUMBER: _ClassVar[int]
    LAYERS_FIELD_NUMBER: _ClassVar[int]
    SCORES_FIELD_NUMBER: _ClassVar[int]
    FAILURES_FIELD_NUMBER: _ClassVar[int]
    name: str
    series: str
    version: str
    step: int
    status: _ckptd_pb2.Status
    codes: _containers.RepeatedScalarFieldContainer[str]
    rejected: bool
    bytes: int
    saved_at: float
    save_seconds: float
    weight_rms: float
    update_ratio: float
    layers: _containers.RepeatedCompositeFieldContainer[Layer]
    scores: _containers.ScalarMap[str, float]
    failures: _containers.ScalarMap[str, str]
    def __init__(self, name: _Optional[str] = ..., series: _Optional[str] = ..., version: _Optional[str] = ..., step: _Optional[int] = ..., status: _Optional[_Union[_ckptd_pb2.Status, str]] = ..., codes: _Optional[_Iterable[str]] = ..., rejected: bool = ..., bytes: _Optional[int] = ..., saved_at: _Optional[float] = ..., save_seconds: _Optional[float] = ..., weight_rms: _Optional[float] = ..., update_ratio: _Optional[float] = ..., layers: _Optional[_Iterable[_Union[Layer, _Mapping]]] = ..., scores: _Optional[_Mapping[str, float]] = ..., failures: _Optional[_Mapping[str, str]] = ...) -> None: ...

class Layer(_message.Message):
    __slots__ = ("name", "rms", "largest", "zero_share", "update_ratio")
    NAME_FIELD_NUMBER: _ClassVar[int]
    RMS_FIELD_NUMBER: _ClassVar[int]
    LARGEST_FIELD_NUMBER: _ClassVar[int]
    ZERO_SHARE_FIELD_NUMBER: _ClassVar[int]
    UPDATE_RATIO_FIELD_NUMBER: _ClassVar[int]
    name: str
    rms: float
    largest: float
    zero_share: float
    update_ratio: float
    def __init__(self, name: _Optional[str] = ..., rms: _Optional[float] = ..., largest: _Optional[float] = ..., zero_share: _Optional[float] = ..., update_ratio: _Optional[float] = ...) -> None: ...
