from oarlock_protos.v1 import common_pb2 as _common_pb2
from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from collections.abc import Iterable as _Iterable, Mapping as _Mapping
from typing import ClassVar as _ClassVar, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class Scorer(_message.Message):
    __slots__ = ("name", "source", "path", "version")
    NAME_FIELD_NUMBER: _ClassVar[int]
    SOURCE_FIELD_NUMBER: _ClassVar[int]
    PATH_FIELD_NUMBER: _ClassVar[int]
    VERSION_FIELD_NUMBER: _ClassVar[int]
    name: str
    source: bytes
    path: str
    version: str
    def __init__(self, name: _Optional[str] = ..., source: _Optional[bytes] = ..., path: _Optional[str] = ..., version: _Optional[str] = ...) -> None: ...

class LoadRewardRequest(_message.Message):
    __slots__ = ("job_id", "scorer", "argument_names", "workers", "timeout_s")
    JOB_ID_FIELD_NUMBER: _ClassVar[int]
    SCORER_FIELD_NUMBER: _ClassVar[int]
    ARGUMENT_NAMES_FIELD_NUMBER: _ClassVar[int]
    WORKERS_FIELD_NUMBER: _ClassVar[int]
    TIMEOUT_S_FIELD_NUMBER: _ClassVar[int]
    job_id: str
    scorer: Scorer
    argument_names: _containers.RepeatedScalarFieldContainer[str]
    workers: int
    timeout_s: float
    def __init__(self, job_id: _Optional[str] = ..., scorer: _Optional[_Union[Scorer, _Mapping]] = ..., argument_names: _Optional[_Iterable[str]] = ..., workers: _Optional[int] = ..., timeout_s: _Optional[float] = ...) -> None: ...

class LoadRewardReply(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class ScoreSample(_message.Message):
    __slots__ = ("completion", "arguments_json")
    COMPLETION_FIELD_NUMBER: _ClassVar[int]
    ARGUMENTS_JSON_FIELD_NUMBER: _ClassVar[int]
    completion: str
    arguments_json: str
    def __init__(self, completion: _Optional[str] = ..., arguments_json: _Optional[str] = ...) -> None: ...

class ScoreRequest(_message.Message):
    __slots__ = ("job_id", "samples")
    JOB_ID_FIELD_NUMBER: _ClassVar[int]
    SAMPLES_FIELD_NUMBER: _ClassVar[int]
    job_id: str
    samples: _containers.RepeatedCompositeFieldContainer[ScoreSample]
    def __init__(self, job_id: _Optional[str] = ..., samples: _Optional[_Iterable[_Union[ScoreSample, _Mapping]]] = ...) -> None: ...

class Verdict(_message.Message):
    __slots__ = ("score", "error", "extras")
    class ExtrasEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: float
        def __init__(self, key: _Optional[str] = ..., value: _Optional[float] = ...) -> None: ...
    SCORE_FIELD_NUMBER: _ClassVar[int]
    ERROR_FIELD_NUMBER: _ClassVar[int]
    EXTRAS_FIELD_NUMBER: _ClassVar[int]
    score: float
    error: str
    extras: _containers.ScalarMap[str, float]
    def __init__(self, score: _Optional[float] = ..., error: _Optional[str] = ..., extras: _Optional[_Mapping[str, float]] = ...) -> None: ...

class ScoreReply(_message.Message):
    __slots__ = ("verdicts", "version")
    VERDICTS_FIELD_NUMBER: _ClassVar[int]
    VERSION_FIELD_NUMBER: _ClassVar[int]
    verdicts: _containers.RepeatedCompositeFieldContainer[Verdict]
    version: str
    def __init__(self, verdicts: _Optional[_Iterable[_Union[Verdict, _Mapping]]] = ..., version: _Optional[str] = ...) -> None: ...
