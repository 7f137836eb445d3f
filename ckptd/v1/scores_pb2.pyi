from ckptd.v1 import ckptd_pb2 as _ckptd_pb2
from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class ScoreRequest(_message.Message):
    __slots__ = ("ref", "path", "scores", "by", "evaluator", "shortfall", "failure")
    class ScoresEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: float
        def __init__(self, key: _Optional[str] = ..., value: _Optional[float] = ...) -> None: ...
    REF_FIELD_NUMBER: _ClassVar[int]
    PATH_FIELD_NUMBER: _ClassVar[int]
    SCORES_FIELD_NUMBER: _ClassVar[int]
    BY_FIELD_NUMBER: _ClassVar[int]
    EVALUATOR_FIELD_NUMBER: _ClassVar[int]
    SHORTFALL_FIELD_NUMBER: _ClassVar[int]
    FAILURE_FIELD_NUMBER: _ClassVar[int]
    ref: str
    path: str
    scores: _containers.ScalarMap[str, float]
    by: str
    evaluator: str
    shortfall: str
    failure: str
    def __init__(self, ref: _Optional[str] = ..., path: _Optional[str] = ..., scores: _Optional[_Mapping[str, float]] = ..., by: _Optional[str] = ..., evaluator: _Optional[str] = ..., shortfall: _Optional[str] = ..., failure: _Optional[str] = ...) -> None: ...

class ScoreResponse(_message.Message):
    __slots__ = ("report",)
    REPORT_FIELD_NUMBER: _ClassVar[int]
    report: _ckptd_pb2.Report
    def __init__(self, report: _Optional[_Union[_ckptd_pb2.Report, _Mapping]] = ...) -> None: ...

class TakeRequest(_message.Message):
    __slots__ = ("ref", "evaluator", "every", "backlog", "has_expectations", "once", "retry_failed", "holding")
    REF_FIELD_NUMBER: _ClassVar[int]
    EVALUATOR_FIELD_NUMBER: _ClassVar[int]
    EVERY_FIELD_NUMBER: _ClassVar[int]
    BACKLOG_FIELD_NUMBER: _ClassVar[int]
    HAS_EXPECTATIONS_FIELD_NUMBER: _ClassVar[int]
    ONCE_FIELD_NUMBER: _ClassVar[int]
    RETRY_FAILED_FIELD_NUMBER: _ClassVar[int]
    HOLDING_FIELD_NUMBER: _ClassVar[int]
    ref: str
    evaluator: str
    every: int
    backlog: int
    has_expectations: bool
    once: bool
    retry_failed: bool
    holding: str
    def __init__(self, ref: _Optional[str] = ..., evaluator: _Optional[str] = ..., every: _Optional[int] = ..., backlog: _Optional[int] = ..., has_expectations: bool = ..., once: bool = ..., retry_failed: bool = ..., holding: _Optional[str] = ...) -> None: ...

class TakeResponse(_message.Message):
    __slots__ = ("report", "note")
    REPORT_FIELD_NUMBER: _ClassVar[int]
    NOTE_FIELD_NUMBER: _ClassVar[int]
    report: _ckptd_pb2.Report
    note: str
    def __init__(self, report: _Optional[_Union[_ckptd_pb2.Report, _Mapping]] = ..., note: _Optional[str] = ...) -> None: ...

class BacklogRequest(_message.Message):
    __slots__ = ("ref", "evaluator", "every", "retry_failed")
    REF_FIELD_NUMBER: _ClassVar[int]
    EVALUATOR_FIELD_NUMBER: _ClassVar[int]
    EVERY_FIELD_NUMBER: _ClassVar[int]
    RETRY_FAILED_FIELD_NUMBER: _ClassVar[int]
    ref: str
    evaluator: str
    every: int
    retry_failed: bool
    def __init__(self, ref: _Optional[str] = ..., evaluator: _Optional[str] = ..., every: _Optional[int] = ..., retry_failed: bool = ...) -> None: ...

class BacklogResponse(_message.Message):
    __slots__ = ("report",)
    REPORT_FIELD_NUMBER: _ClassVar[int]
    report: _ckptd_pb2.Report
    def __init__(self, report: _Optional[_Union[_ckptd_pb2.Report, _Mapping]] = ...) -> None: ...
