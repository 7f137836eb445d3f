from google.protobuf.internal import containers as _containers
from google.protobuf.internal import enum_type_wrapper as _enum_type_wrapper
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class Status(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    STATUS_UNSPECIFIED: _ClassVar[Status]
    STATUS_WRITING: _ClassVar[Status]
    STATUS_VALID: _ClassVar[Status]
    STATUS_PARTIAL: _ClassVar[Status]
    STATUS_SUSPECT: _ClassVar[Status]
    STATUS_INVALID: _ClassVar[Status]
    STATUS_UNREADABLE: _ClassVar[Status]
    STATUS_UNSUPPORTED: _ClassVar[Status]

class Severity(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    SEVERITY_UNSPECIFIED: _ClassVar[Severity]
    SEVERITY_NOTE: _ClassVar[Severity]
    SEVERITY_SUSPECT: _ClassVar[Severity]
    SEVERITY_INVALID: _ClassVar[Severity]
    SEVERITY_UNREADABLE: _ClassVar[Severity]
STATUS_UNSPECIFIED: Status
STATUS_WRITING: Status
STATUS_VALID: Status
STATUS_PARTIAL: Status
STATUS_SUSPECT: Status
STATUS_INVALID: Status
STATUS_UNREADABLE: Status
STATUS_UNSUPPORTED: Status
SEVERITY_UNSPECIFIED: Severity
SEVERITY_NOTE: Severity
SEVERITY_SUSPECT: Severity
SEVERITY_INVALID: Severity
SEVERITY_UNREADABLE: Severity

class Finding(_message.Message):
    __slots__ = ("code", "severity", "message", "hint", "file", "offset", "tensor")
    CODE_FIELD_NUMBER: _ClassVar[int]
    SEVERITY_FIELD_NUMBER: _ClassVar[int]
    MESSAGE_FIELD_NUMBER: _ClassVar[int]
    HINT_FIELD_NUMBER: _ClassVar[int]
    FILE_FIELD_NUMBER: _ClassVar[int]
    OFFSET_FIELD_NUMBER: _ClassVar[int]
    TENSOR_FIELD_NUMBER: _ClassVar[int]
    code: str
    severity: Severity
    message: str
    hint: str
    file: str
    offset: int
    tensor: str
    def __init__(self, code: _Optional[str] = ..., severity: _Optional[_Union[Severity, str]] = ..., message: _Optional[str] = ..., hint: _Optional[str] = ..., file: _Optional[str] = ..., offset: _Optional[int] = ..., tensor: _Optional[str] = ...) -> None: ...

class Report(_message.Message):
    __slots__ = ("name", "version", "status", "format", "bytes", "tensors", "devices", "step", "checks", "findings", "saved_at", "mirrored", "source_exists", "tags", "rejected", "accepted", "job", "attempt")
    NAME_FIELD_NUMBER: _ClassVar[int]
    VERSION_FIELD_NUMBER: _ClassVar[int]
    STATUS_FIELD_NUMBER: _ClassVar[int]
    FORMAT_FIELD_NUMBER: _ClassVar[int]
    BYTES_FIELD_NUMBER: _ClassVar[int]
    TENSORS_FIELD_NUMBER: _ClassVar[int]
    DEVICES_FIELD_NUMBER: _ClassVar[int]
    STEP_FIELD_NUMBER: _ClassVar[int]
    CHECKS_FIELD_NUMBER: _ClassVar[int]
    FINDINGS_FIELD_NUMBER: _ClassVar[int]
    SAVED_AT_FIELD_NUMBER: _ClassVar[int]
    MIRRORED_FIELD_NUMBER: _ClassVar[int]
    SOURCE_EXISTS_FIELD_NUMBER: _ClassVar[int]
    TAGS_FIELD_NUMBER: _ClassVar[int]
    REJECTED_FIELD_NUMBER: _ClassVar[int]
    ACCEPTED_FIELD_NUMBER: _ClassVar[int]
    JOB_FIELD_NUMBER: _ClassVar[int]
    ATTEMPT_FIELD_NUMBER: _ClassVar[int]
    name: str
    version: str
    status: Status
    format: str
    bytes: int
    tensors: int
    devices: _containers.RepeatedScalarFieldContainer[str]
    step: int
    checks: _containers.RepeatedScalarFieldContainer[str]
    findings: _containers.RepeatedCompositeFieldContainer[Finding]
    saved_at: float
    mirrored: bool
    source_exists: bool
    tags: _containers.RepeatedScalarFieldContainer[str]
    rejected: bool
    accepted: bool
    job: str
    attempt: int
    def __init__(self, name: _Optional[str] = ..., version: _Optional[str] = ..., status: _Optional[_Union[Status, str]] = ..., format: _Optional[str] = ..., bytes: _Optional[int] = ..., tensors: _Optional[int] = ..., devices: _Optional[_Iterable[str]] = ..., step: _Optional[int] = ..., checks: _Optional[_Iterable[str]] = ..., findings: _Optional[_Iterable[_Union[Finding, _Mapping]]] = ..., saved_at: _Optional[float] = ..., mirrored: bool = ..., source_exists: bool = ..., tags: _Optional[_Iterable[str]] = ..., rejected: bool = ..., accepted: bool = ..., job: _Optional[str] = ..., attempt: _Optional[int] = ...) -> None: ...

class ListRequest(_message.Message):
    __slots__ = ("ref", "to_resume")
    REF_FIELD_NUMBER: _ClassVar[int]
    TO_RESUME_FIELD_NUMBER: _ClassVar[int]
    ref: str
    to_resume: bool
    def __init__(self, ref: _Optional[str] = ..., to_resume: bool = ...) -> None: ...

class ListResponse(_message.Message):
    __slots__ = ("report",)
    REPORT_FIELD_NUMBER: _ClassVar[int]
    report: Report
    def __init__(self, report: _Optional[_Union[Report, _Mapping]] = ...) -> None: ...

class VerdictsResponse(_message.Message):
    __slots__ = ("name", "marks", "record", "mirrored")
    NAME_FIELD_NUMBER: _ClassVar[int]
    MARKS_FIELD_NUMBER: _ClassVar[int]
    RECORD_FIELD_NUMBER: _ClassVar[int]
    MIRRORED_FIELD_NUMBER: _ClassVar[int]
    name: bytes
    marks: _containers.RepeatedScalarFieldContainer[bytes]
    record: bytes
    mirrored: bool
    def __init__(self, name: _Optional[bytes] = ..., marks: _Optional[_Iterable[bytes]] = ..., record: _Optional[bytes] = ..., mirrored: bool = ...) -> None: ...

class WaitRequest(_message.Message):
    __slots__ = ("name", "path")
    NAME_FIELD_NUMBER: _ClassVar[int]
    PATH_FIELD_NUMBER: _ClassVar[int]
    name: str
    path: str
    def __init__(self, name: _Optional[str] = ..., path: _Optional[str] = ...) -> None: ...

class WaitResponse(_message.Message):
    __slots__ = ("report",)
    REPORT_FIELD_NUMBER: _ClassVar[int]
    report: Report
    def __init__(self, report: _Optional[_Union[Report, _Mapping]] = ...) -> None: ...

class ResolveRequest(_message.Message):
    __slots__ = ("ref", "omit_tensors", "omit_chunks", "version", "reader")
    REF_FIELD_NUMBER: _ClassVar[int]
    OMIT_TENSORS_FIELD_NUMBER: _ClassVar[int]
    OMIT_CHUNKS_FIELD_NUMBER: _ClassVar[int]
    VERSION_FIELD_NUMBER: _ClassVar[int]
    READER_FIELD_NUMBER: _ClassVar[int]
    ref: str
    omit_tensors: bool
    omit_chunks: bool
    version: str
    reader: str
    def __init__(self, ref: _Optional[str] = ..., omit_tensors: bool = ..., omit_chunks: bool = ..., version: _Optional[str] = ..., reader: _Optional[str] = ...) -> None: ...

class ReleaseRequest(_message.Message):
    __slots__ = ("version", "reader")
    VERSION_FIELD_NUMBER: _ClassVar[int]
    READER_FIELD_NUMBER: _ClassVar[int]
    version: str
    reader: str
    def __init__(self, version: _Optional[str] = ..., reader: _Optional[str] = ...) -> None: ...

class ReleaseResponse(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class ResolveResponse(_message.Message):
    __slots__ = ("report", "local_path", "files", "chunks", "tensors", "is_directory", "files_blake3", "holders", "grpc_port", "bulk_port", "has_files")
    REPORT_FIELD_NUMBER: _ClassVar[int]
    LOCAL_PATH_FIELD_NUMBER: _ClassVar[int]
    FILES_FIELD_NUMBER: _ClassVar[int]
    CHUNKS_FIELD_NUMBER: _ClassVar[int]
    TENSORS_FIELD_NUMBER: _ClassVar[int]
    IS_DIRECTORY_FIELD_NUMBER: _ClassVar[int]
    FILES_BLAKE3_FIELD_NUMBER: _ClassVar[int]
    HOLDERS_FIELD_NUMBER: _ClassVar[int]
    GRPC_PORT_FIELD_NUMBER: _ClassVar[int]
    BULK_PORT_FIELD_NUMBER: _ClassVar[int]
    HAS_FILES_FIELD_NUMBER: _ClassVar[int]
    report: Report
    local_path: str
    files: _containers.RepeatedCompositeFieldContainer[File]
    chunks: _containers.RepeatedCompositeFieldContainer[Chunk]
    tensors: _containers.RepeatedCompositeFieldContainer[Tensor]
    is_directory: bool
    files_blake3: bytes
    holders: _containers.RepeatedScalarFieldContainer[str]
    grpc_port: int
    bulk_port: int
    has_files: bool
    def __init__(self, report: _Optional[_Union[Report, _Mapping]] = ..., local_path: _Optional[str] = ..., files: _Optional[_Iterable[_Union[File, _Mapping]]] = ..., chunks: _Optional[_Iterable[_Union[Chunk, _Mapping]]] = ..., tensors: _Optional[_Iterable[_Union[Tensor, _Mapping]]] = ..., is_directory: bool = ..., files_blake3: _Optional[bytes] = ..., holders: _Optional[_Iterable[str]] = ..., grpc_port: _Optional[int] = ..., bulk_port: _Optional[int] = ..., has_files: bool = ...) -> None: ...

class File(_message.Message):
    __slots__ = ("path", "size_bytes")
    PATH_FIELD_NUMBER: _ClassVar[int]
    SIZE_BYTES_FIELD_NUMBER: _ClassVar[int]
    path: str
    size_bytes: int
    def __init__(self, path: _Optional[str] = ..., size_bytes: _Optional[int] = ...) -> None: ...

class Chunk(_message.Message):
    __slots__ = ("file", "offset", "size_bytes", "blake3", "xxh3")
    FILE_FIELD_NUMBER: _ClassVar[int]
    OFFSET_FIELD_NUMBER: _ClassVar[int]
    SIZE_BYTES_FIELD_NUMBER: _ClassVar[int]
    BLAKE3_FIELD_NUMBER: _ClassVar[int]
    XXH3_FIELD_NUMBER: _ClassVar[int]
    file: int
    offset: int
    size_bytes: int
    blake3: bytes
    xxh3: bytes
    def __init__(self, file: _Optional[int] = ..., offset: _Optional[int] = ..., size_bytes: _Optional[int] = ..., blake3: _Optional[bytes] = ..., xxh3: _Optional[bytes] = ...) -> None: ...

class Tensor(_message.Message):
    __slots__ = ("name", "part", "dtype", "shape", "strides", "device", "file", "offset", "big_endian", "whole_shape", "origin")
    NAME_FIELD_NUMBER: _ClassVar[int]
    PART_FIELD_NUMBER: _ClassVar[int]
    DTYPE_FIELD_NUMBER: _ClassVar[int]
    SHAPE_FIELD_NUMBER: _ClassVar[int]
    STRIDES_FIELD_NUMBER: _ClassVar[int]
    DEVICE_FIELD_NUMBER: _ClassVar[int]
    FILE_FIELD_NUMBER: _ClassVar[int]
    OFFSET_FIELD_NUMBER: _ClassVar[int]
    BIG_ENDIAN_FIELD_NUMBER: _ClassVar[int]
    WHOLE_SHAPE_FIELD_NUMBER: _ClassVar[int]
    ORIGIN_FIELD_NUMBER: _ClassVar[int]
    name: str
    part: str
    dtype: str
    shape: _containers.RepeatedScalarFieldContainer[int]
    strides: _containers.RepeatedScalarFieldContainer[int]
    device: str
    file: int
    offset: int
    big_endian: bool
    whole_shape: _containers.RepeatedScalarFieldContainer[int]
    origin: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, name: _Optional[str] = ..., part: _Optional[str] = ..., dtype: _Optional[str] = ..., shape: _Optional[_Iterable[int]] = ..., strides: _Optional[_Iterable[int]] = ..., device: _Optional[str] = ..., file: _Optional[int] = ..., offset: _Optional[int] = ..., big_endian: bool = ..., whole_shape: _Optional[_Iterable[int]] = ..., origin: _Optional[_Iterable[int]] = ...) -> None: ...

class SelectRequest(_message.Message):
    __slots__ = ("version", "select")
    VERSION_FIELD_NUMBER: _ClassVar[int]
    SELECT_FIELD_NUMBER: _ClassVar[int]
    version: str
    select: str
    def __init__(self, version: _Optional[str] = ..., select: _Optional[str] = ...) -> None: ...

class SelectResponse(_message.Message):
    __slots__ = ("part",)
    PART_FIELD_NUMBER: _ClassVar[int]
    part: bytes
    def __init__(self, part: _Optional[bytes] = ...) -> None: ...

class Range(_message.Message):
    __slots__ = ("file", "offset", "size_bytes", "base")
    FILE_FIELD_NUMBER: _ClassVar[int]
    OFFSET_FIELD_NUMBER: _ClassVar[int]
    SIZE_BYTES_FIELD_NUMBER: _ClassVar[int]
    BASE_FIELD_NUMBER: _ClassVar[int]
    file: int
    offset: int
    size_bytes: int
    base: bytes
    def __init__(self, file: _Optional[int] = ..., offset: _Optional[int] = ..., size_bytes: _Optional[int] = ..., base: _Optional[bytes] = ...) -> None: ...

class ReadRequest(_message.Message):
    __slots__ = ("version", "ranges", "unchecked", "packed")
    VERSION_FIELD_NUMBER: _ClassVar[int]
    RANGES_FIELD_NUMBER: _ClassVar[int]
    UNCHECKED_FIELD_NUMBER: _ClassVar[int]
    PACKED_FIELD_NUMBER: _ClassVar[int]
    version: str
    ranges: _containers.RepeatedCompositeFieldContainer[Range]
    unchecked: bool
    packed: bool
    def __init__(self, version: _Optional[str] = ..., ranges: _Optional[_Iterable[_Union[Range, _Mapping]]] = ..., unchecked: bool = ..., packed: bool = ...) -> None: ...

class ReadResponse(_message.Message):
    __slots__ = ("data", "delta", "deltas")
    DATA_FIELD_NUMBER: _ClassVar[int]
    DELTA_FIELD_NUMBER: _ClassVar[int]
    DELTAS_FIELD_NUMBER: _ClassVar[int]
    data: bytes
    delta: bytes
    deltas: _containers.RepeatedScalarFieldContainer[bytes]
    def __init__(self, data: _Optional[bytes] = ..., delta: _Optional[bytes] = ..., deltas: _Optional[_Iterable[bytes]] = ...) -> None: ...

class WatchRequest(_message.Message):
    __slots__ = ("ref", "cursor")
    REF_FIELD_NUMBER: _ClassVar[int]
    CURSOR_FIELD_NUMBER: _ClassVar[int]
    ref: str
    cursor: str
    def __init__(self, ref: _Optional[str] = ..., cursor: _Optional[str] = ...) -> None: ...

class WatchResponse(_message.Message):
    __slots__ = ("report", "cursor")
    REPORT_FIELD_NUMBER: _ClassVar[int]
    CURSOR_FIELD_NUMBER: _ClassVar[int]
    report: Report
    cursor: str
    def __init__(self, report: _Optional[_Union[Report, _Mapping]] = ..., cursor: _Optional[str] = ...) -> None: ...

class NodesRequest(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class NodesResponse(_message.Message):
    __slots__ = ("nodes",)
    NODES_FIELD_NUMBER: _ClassVar[int]
    nodes: _containers.RepeatedCompositeFieldContainer[Node]
    def __init__(self, nodes: _Optional[_Iterable[_Union[Node, _Mapping]]] = ...) -> None: ...

class Node(_message.Message):
    __slots__ = ("id", "address", "release", "roots", "mirrors", "mirror_bytes")
    ID_FIELD_NUMBER: _ClassVar[int]
    ADDRESS_FIELD_NUMBER: _ClassVar[int]
    RELEASE_FIELD_NUMBER: _ClassVar[int]
    ROOTS_FIELD_NUMBER: _ClassVar[int]
    MIRRORS_FIELD_NUMBER: _ClassVar[int]
    MIRROR_BYTES_FIELD_NUMBER: _ClassVar[int]
    id: str
    address: str
    release: str
    roots: _containers.RepeatedScalarFieldContainer[str]
    mirrors: int
    mirror_bytes: int
    def __init__(self, id: _Optional[str] = ..., address: _Optional[str] = ..., release: _Optional[str] = ..., roots: _Optional[_Iterable[str]] = ..., mirrors: _Optional[int] = ..., mirror_bytes: _Optional[int] = ...) -> None: ...

class RunsRequest(_message.Message):
    __slots__ = ("ref",)
    REF_FIELD_NUMBER: _ClassVar[int]
    ref: str
    def __init__(self, ref: _Optional[str] = ...) -> None: ...

class RunsResponse(_message.Message):
    __slots__ = ("name", "saves", "newest", "last_good", "bad", "bytes", "mirrors", "hazards")
    NAME_FIELD_NUMBER: _ClassVar[int]
    SAVES_FIELD_NUMBER: _ClassVar[int]
    NEWEST_FIELD_NUMBER: _ClassVar[int]
    LAST_GOOD_FIELD_NUMBER: _ClassVar[int]
    BAD_FIELD_NUMBER: _ClassVar[int]
    BYTES_FIELD_NUMBER: _ClassVar[int]
    MIRRORS_FIELD_NUMBER: _ClassVar[int]
    HAZARDS_FIELD_NUMBER: _ClassVar[int]
    name: str
    saves: int
    newest: Report
    last_good: Report
    bad: _containers.RepeatedCompositeFieldContainer[Report]
    bytes: int
    mirrors: _containers.RepeatedCompositeFieldContainer[KeptMirror]
    hazards: _containers.RepeatedCompositeFieldContainer[Hazard]
    def __init__(self, name: _Optional[str] = ..., saves: _Optional[int] = ..., newest: _Optional[_Union[Report, _Mapping]] = ..., last_good: _Optional[_Union[Report, _Mapping]] = ..., bad: _Optional[_Iterable[_Union[Report, _Mapping]]] = ..., bytes: _Optional[int] = ..., mirrors: _Optional[_Iterable[_Union[KeptMirror, _Mapping]]] = ..., hazards: _Optional[_Iterable[_Union[Hazard, _Mapping]]] = ...) -> None: ...

class Hazard(_message.Message):
    __slots__ = ("code", "message", "hint", "since", "node")
    CODE_FIELD_NUMBER: _ClassVar[int]
    MESSAGE_FIELD_NUMBER: _ClassVar[int]
    HINT_FIELD_NUMBER: _ClassVar[int]
    SINCE_FIELD_NUMBER: _ClassVar[int]
    NODE_FIELD_NUMBER: _ClassVar[int]
    code: str
    message: str
    hint: str
    since: float
    node: str
    def __init__(self, code: _Optional[str] = ..., message: _Optional[str] = ..., hint: _Optional[str] = ..., since: _Optional[float] = ..., node: _Optional[str] = ...) -> None: ...

class KeptMirror(_message.Message):
    __slots__ = ("name", "version", "bytes", "own_bytes", "reasons")
    NAME_FIELD_NUMBER: _ClassVar[int]
    VERSION_FIELD_NUMBER: _ClassVar[int]
    BYTES_FIELD_NUMBER: _ClassVar[int]
    OWN_BYTES_FIELD_NUMBER: _ClassVar[int]
    REASONS_FIELD_NUMBER: _ClassVar[int]
    name: str
    version: str
    bytes: int
    own_bytes: int
    reasons: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, name: _Optional[str] = ..., version: _Optional[str] = ..., bytes: _Optional[int] = ..., own_bytes: _Optional[int] = ..., reasons: _Optional[_Iterable[str]] = ...) -> None: ...

class LogRequest(_message.Message):
    __slots__ = ("ref",)
    REF_FIELD_NUMBER: _ClassVar[int]
    ref: str
    def __init__(self, ref: _Optional[str] = ...) -> None: ...

class LogResponse(_message.Message):
    __slots__ = ("at", "action", "name", "version", "tag", "by")
    AT_FIELD_NUMBER: _ClassVar[int]
    ACTION_FIELD_NUMBER: _ClassVar[int]
    NAME_FIELD_NUMBER: _ClassVar[int]
    VERSION_FIELD_NUMBER: _ClassVar[int]
    TAG_FIELD_NUMBER: _ClassVar[int]
    BY_FIELD_NUMBER: _ClassVar[int]
    at: float
    action: str
    name: str
    version: str
    tag: str
    by: str
    def __init__(self, at: _Optional[float] = ..., action: _Optional[str] = ..., name: _Optional[str] = ..., version: _Optional[str] = ..., tag: _Optional[str] = ..., by: _Optional[str] = ...) -> None: ...

class TagRequest(_message.Message):
    __slots__ = ("ref", "tag", "delete", "by")
    REF_FIELD_NUMBER: _ClassVar[int]
    TAG_FIELD_NUMBER: _ClassVar[int]
    DELETE_FIELD_NUMBER: _ClassVar[int]
    BY_FIELD_NUMBER: _ClassVar[int]
    ref: str
    tag: str
    delete: bool
    by: str
    def __init__(self, ref: _Optional[str] = ..., tag: _Optional[str] = ..., delete: bool = ..., by: _Optional[str] = ...) -> None: ...

class TagResponse(_message.Message):
    __slots__ = ("report",)
    REPORT_FIELD_NUMBER: _ClassVar[int]
    report: Report
    def __init__(self, report: _Optional[_Union[Report, _Mapping]] = ...) -> None: ...

class RejectRequest(_message.Message):
    __slots__ = ("ref", "undo", "by")
    REF_FIELD_NUMBER: _ClassVar[int]
    UNDO_FIELD_NUMBER: _ClassVar[int]
    BY_FIELD_NUMBER: _ClassVar[int]
    ref: str
    undo: bool
    by: str
    def __init__(self, ref: _Optional[str] = ..., undo: bool = ..., by: _Optional[str] = ...) -> None: ...

class RejectResponse(_message.Message):
    __slots__ = ("report",)
    REPORT_FIELD_NUMBER: _ClassVar[int]
    report: Report
    def __init__(self, report: _Optional[_Union[Report, _Mapping]] = ...) -> None: ...

class AcceptRequest(_message.Message):
    __slots__ = ("ref", "undo", "by")
    REF_FIELD_NUMBER: _ClassVar[int]
    UNDO_FIELD_NUMBER: _ClassVar[int]
    BY_FIELD_NUMBER: _ClassVar[int]
    ref: str
    undo: bool
    by: str
    def __init__(self, ref: _Optional[str] = ..., undo: bool = ..., by: _Optional[str] = ...) -> None: ...

class AcceptResponse(_message.Message):
    __slots__ = ("report",)
    REPORT_FIELD_NUMBER: _ClassVar[int]
    report: Report
    def __init__(self, report: _Optional[_Union[Report, _Mapping]] = ...) -> None: ...

class ForgetRequest(_message.Message):
    __slots__ = ("ref", "force", "dry_run", "by")
    REF_FIELD_NUMBER: _ClassVar[int]
    FORCE_FIELD_NUMBER: _ClassVar[int]
    DRY_RUN_FIELD_NUMBER: _ClassVar[int]
    BY_FIELD_NUMBER: _ClassVar[int]
    ref: str
    force: bool
    dry_run: bool
    by: str
    def __init__(self, ref: _Optional[str] = ..., force: bool = ..., dry_run: bool = ..., by: _Optional[str] = ...) -> None: ...

class ForgetResponse(_message.Message):
    __slots__ = ("report",)
    REPORT_FIELD_NUMBER: _ClassVar[int]
    report: Report
    def __init__(self, report: _Optional[_Union[Report, _Mapping]] = ...) -> None: ...

class ScrubRequest(_message.Message):
    __slots__ = ("ref",)
    REF_FIELD_NUMBER: _ClassVar[int]
    ref: str
    def __init__(self, ref: _Optional[str] = ...) -> None: ...

class ScrubResponse(_message.Message):
    __slots__ = ("report", "problem")
    REPORT_FIELD_NUMBER: _ClassVar[int]
    PROBLEM_FIELD_NUMBER: _ClassVar[int]
    report: Report
    problem: str
    def __init__(self, report: _Optional[_Union[Report, _Mapping]] = ..., problem: _Optional[str] = ...) -> None: ...

class ExamineRequest(_message.Message):
    __slots__ = ("name", "shares", "share", "files", "is_mirrored")
    class File(_message.Message):
        __slots__ = ("path", "size_bytes", "version", "node", "fingerprint")
        PATH_FIELD_NUMBER: _ClassVar[int]
        SIZE_BYTES_FIELD_NUMBER: _ClassVar[int]
        VERSION_FIELD_NUMBER: _ClassVar[int]
        NODE_FIELD_NUMBER: _ClassVar[int]
        FINGERPRINT_FIELD_NUMBER: _ClassVar[int]
        path: str
        size_bytes: int
        version: str
        node: str
        fingerprint: str
        def __init__(self, path: _Optional[str] = ..., size_bytes: _Optional[int] = ..., version: _Optional[str] = ..., node: _Optional[str] = ..., fingerprint: _Optional[str] = ...) -> None: ...
    NAME_FIELD_NUMBER: _ClassVar[int]
    SHARES_FIELD_NUMBER: _ClassVar[int]
    SHARE_FIELD_NUMBER: _ClassVar[int]
    FILES_FIELD_NUMBER: _ClassVar[int]
    IS_MIRRORED_FIELD_NUMBER: _ClassVar[int]
    name: str
    shares: _containers.RepeatedScalarFieldContainer[str]
    share: str
    files: _containers.RepeatedCompositeFieldContainer[ExamineRequest.File]
    is_mirrored: bool
    def __init__(self, name: _Optional[str] = ..., shares: _Optional[_Iterable[str]] = ..., share: _Optional[str] = ..., files: _Optional[_Iterable[_Union[ExamineRequest.File, _Mapping]]] = ..., is_mirrored: bool = ...) -> None: ...

class ExamineResponse(_message.Message):
    __slots__ = ("size_bytes", "mirror_error", "load_test", "is_loaded", "summaries")
    SIZE_BYTES_FIELD_NUMBER: _ClassVar[int]
    MIRROR_ERROR_FIELD_NUMBER: _ClassVar[int]
    LOAD_TEST_FIELD_NUMBER: _ClassVar[int]
    IS_LOADED_FIELD_NUMBER: _ClassVar[int]
    SUMMARIES_FIELD_NUMBER: _ClassVar[int]
    size_bytes: int
    mirror_error: str
    load_test: Report
    is_loaded: bool
    summaries: bytes
    def __init__(self, size_bytes: _Optional[int] = ..., mirror_error: _Optional[str] = ..., load_test: _Optional[_Union[Report, _Mapping]] = ..., is_loaded: bool = ..., summaries: _Optional[bytes] = ...) -> None: ...

class UploadRequest(_message.Message):
    __slots__ = ("remote", "name", "version", "piece", "paths")
    REMOTE_FIELD_NUMBER: _ClassVar[int]
    NAME_FIELD_NUMBER: _ClassVar[int]
    VERSION_FIELD_NUMBER: _ClassVar[int]
    PIECE_FIELD_NUMBER: _ClassVar[int]
    PATHS_FIELD_NUMBER: _ClassVar[int]
    remote: str
    name: str
    version: str
    piece: str
    paths: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, remote: _Optional[str] = ..., name: _Optional[str] = ..., version: _Optional[str] = ..., piece: _Optional[str] = ..., paths: _Optional[_Iterable[str]] = ...) -> None: ...

class UploadResponse(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class MapRequest(_message.Message):
    __slots__ = ("version",)
    VERSION_FIELD_NUMBER: _ClassVar[int]
    version: str
    def __init__(self, version: _Optional[str] = ...) -> None: ...

class MapResponse(_message.Message):
    __slots__ = ("node", "address", "files", "others")
    NODE_FIELD_NUMBER: _ClassVar[int]
    ADDRESS_FIELD_NUMBER: _ClassVar[int]
    FILES_FIELD_NUMBER: _ClassVar[int]
    OTHERS_FIELD_NUMBER: _ClassVar[int]
    node: str
    address: str
    files: _containers.RepeatedScalarFieldContainer[str]
    others: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, node: _Optional[str] = ..., address: _Optional[str] = ..., files: _Optional[_Iterable[str]] = ..., others: _Optional[_Iterable[str]] = ...) -> None: ...

class OwnRequest(_message.Message):
    __slots__ = ("version",)
    VERSION_FIELD_NUMBER: _ClassVar[int]
    version: str
    def __init__(self, version: _Optional[str] = ...) -> None: ...

class OwnResponse(_message.Message):
    __slots__ = ("has_all", "paths")
    HAS_ALL_FIELD_NUMBER: _ClassVar[int]
    PATHS_FIELD_NUMBER: _ClassVar[int]
    has_all: bool
    paths: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, has_all: bool = ..., paths: _Optional[_Iterable[str]] = ...) -> None: ...

class AttemptRequest(_message.Message):
    __slots__ = ("directory", "job", "attempt", "began", "ended")
    DIRECTORY_FIELD_NUMBER: _ClassVar[int]
    JOB_FIELD_NUMBER: _ClassVar[int]
    ATTEMPT_FIELD_NUMBER: _ClassVar[int]
    BEGAN_FIELD_NUMBER: _ClassVar[int]
    ENDED_FIELD_NUMBER: _ClassVar[int]
    directory: str
    job: str
    attempt: int
    began: float
    ended: float
    def __init__(self, directory: _Optional[str] = ..., job: _Optional[str] = ..., attempt: _Optional[int] = ..., began: _Optional[float] = ..., ended: _Optional[float] = ...) -> None: ...

class AttemptResponse(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...
