from oarlock_protos.v1 import reward_pb2 as _reward_pb2
from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from collections.abc import Iterable as _Iterable, Mapping as _Mapping
from typing import ClassVar as _ClassVar, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class Device(_message.Message):
    __slots__ = ("id", "kind", "fast_bf16", "memory_bytes", "host", "host_memory_bytes")
    ID_FIELD_NUMBER: _ClassVar[int]
    KIND_FIELD_NUMBER: _ClassVar[int]
    FAST_BF16_FIELD_NUMBER: _ClassVar[int]
    MEMORY_BYTES_FIELD_NUMBER: _ClassVar[int]
    HOST_FIELD_NUMBER: _ClassVar[int]
    HOST_MEMORY_BYTES_FIELD_NUMBER: _ClassVar[int]
    id: str
    kind: str
    fast_bf16: bool
    memory_bytes: int
    host: str
    host_memory_bytes: int
    def __init__(self, id: _Optional[str] = ..., kind: _Optional[str] = ..., fast_bf16: _Optional[bool] = ..., memory_bytes: _Optional[int] = ..., host: _Optional[str] = ..., host_memory_bytes: _Optional[int] = ...) -> None: ...

class Term(_message.Message):
    __slots__ = ("cluster", "number")
    CLUSTER_FIELD_NUMBER: _ClassVar[int]
    NUMBER_FIELD_NUMBER: _ClassVar[int]
    cluster: str
    number: int
    def __init__(self, cluster: _Optional[str] = ..., number: _Optional[int] = ...) -> None: ...

class ServiceInfo(_message.Message):
    __slots__ = ("role", "id", "job", "host", "pid", "state", "version", "address", "metrics_url", "devices", "instance", "term", "claim", "draining", "problem", "leader", "nodes")
    ROLE_FIELD_NUMBER: _ClassVar[int]
    ID_FIELD_NUMBER: _ClassVar[int]
    JOB_FIELD_NUMBER: _ClassVar[int]
    HOST_FIELD_NUMBER: _ClassVar[int]
    PID_FIELD_NUMBER: _ClassVar[int]
    STATE_FIELD_NUMBER: _ClassVar[int]
    VERSION_FIELD_NUMBER: _ClassVar[int]
    ADDRESS_FIELD_NUMBER: _ClassVar[int]
    METRICS_URL_FIELD_NUMBER: _ClassVar[int]
    DEVICES_FIELD_NUMBER: _ClassVar[int]
    INSTANCE_FIELD_NUMBER: _ClassVar[int]
    TERM_FIELD_NUMBER: _ClassVar[int]
    CLAIM_FIELD_NUMBER: _ClassVar[int]
    DRAINING_FIELD_NUMBER: _ClassVar[int]
    PROBLEM_FIELD_NUMBER: _ClassVar[int]
    LEADER_FIELD_NUMBER: _ClassVar[int]
    NODES_FIELD_NUMBER: _ClassVar[int]
    role: str
    id: str
    job: str
    host: str
    pid: int
    state: str
    version: str
    address: str
    metrics_url: str
    devices: _containers.RepeatedCompositeFieldContainer[Device]
    instance: str
    term: Term
    claim: int
    draining: bool
    problem: str
    leader: str
    nodes: int
    def __init__(self, role: _Optional[str] = ..., id: _Optional[str] = ..., job: _Optional[str] = ..., host: _Optional[str] = ..., pid: _Optional[int] = ..., state: _Optional[str] = ..., version: _Optional[str] = ..., address: _Optional[str] = ..., metrics_url: _Optional[str] = ..., devices: _Optional[_Iterable[_Union[Device, _Mapping]]] = ..., instance: _Optional[str] = ..., term: _Optional[_Union[Term, _Mapping]] = ..., claim: _Optional[int] = ..., draining: _Optional[bool] = ..., problem: _Optional[str] = ..., leader: _Optional[str] = ..., nodes: _Optional[int] = ...) -> None: ...

class RegisterRequest(_message.Message):
    __slots__ = ("service",)
    SERVICE_FIELD_NUMBER: _ClassVar[int]
    service: ServiceInfo
    def __init__(self, service: _Optional[_Union[ServiceInfo, _Mapping]] = ...) -> None: ...

class RegisterReply(_message.Message):
    __slots__ = ("term", "unload", "lease_s")
    TERM_FIELD_NUMBER: _ClassVar[int]
    UNLOAD_FIELD_NUMBER: _ClassVar[int]
    LEASE_S_FIELD_NUMBER: _ClassVar[int]
    term: Term
    unload: bool
    lease_s: float
    def __init__(self, term: _Optional[_Union[Term, _Mapping]] = ..., unload: _Optional[bool] = ..., lease_s: _Optional[float] = ...) -> None: ...

class JobStatus(_message.Message):
    __slots__ = ("id", "state", "step", "waiting_for", "output_dir", "error", "exit_status", "limited_by", "learner_idle_share", "replicas_idle_share")
    ID_FIELD_NUMBER: _ClassVar[int]
    STATE_FIELD_NUMBER: _ClassVar[int]
    STEP_FIELD_NUMBER: _ClassVar[int]
    WAITING_FOR_FIELD_NUMBER: _ClassVar[int]
    OUTPUT_DIR_FIELD_NUMBER: _ClassVar[int]
    ERROR_FIELD_NUMBER: _ClassVar[int]
    EXIT_STATUS_FIELD_NUMBER: _ClassVar[int]
    LIMITED_BY_FIELD_NUMBER: _ClassVar[int]
    LEARNER_IDLE_SHARE_FIELD_NUMBER: _ClassVar[int]
    REPLICAS_IDLE_SHARE_FIELD_NUMBER: _ClassVar[int]
    id: str
    state: str
    step: int
    waiting_for: str
    output_dir: str
    error: str
    exit_status: int
    limited_by: str
    learner_idle_share: float
    replicas_idle_share: float
    def __init__(self, id: _Optional[str] = ..., state: _Optional[str] = ..., step: _Optional[int] = ..., waiting_for: _Optional[str] = ..., output_dir: _Optional[str] = ..., error: _Optional[str] = ..., exit_status: _Optional[int] = ..., limited_by: _Optional[str] = ..., learner_idle_share: _Optional[float] = ..., replicas_idle_share: _Optional[float] = ...) -> None: ...

class StatusRequest(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class StatusReply(_message.Message):
    __slots__ = ("jobs", "services", "replicas")
    class ReplicasEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: int
        def __init__(self, key: _Optional[str] = ..., value: _Optional[int] = ...) -> None: ...
    JOBS_FIELD_NUMBER: _ClassVar[int]
    SERVICES_FIELD_NUMBER: _ClassVar[int]
    REPLICAS_FIELD_NUMBER: _ClassVar[int]
    jobs: _containers.RepeatedCompositeFieldContainer[JobStatus]
    services: _containers.RepeatedCompositeFieldContainer[ServiceInfo]
    replicas: _containers.ScalarMap[str, int]
    def __init__(self, jobs: _Optional[_Iterable[_Union[JobStatus, _Mapping]]] = ..., services: _Optional[_Iterable[_Union[ServiceInfo, _Mapping]]] = ..., replicas: _Optional[_Mapping[str, int]] = ...) -> None: ...

class SubmitRequest(_message.Message):
    __slots__ = ("settings_json", "allow_changes", "scorer")
    SETTINGS_JSON_FIELD_NUMBER: _ClassVar[int]
    ALLOW_CHANGES_FIELD_NUMBER: _ClassVar[int]
    SCORER_FIELD_NUMBER: _ClassVar[int]
    settings_json: str
    allow_changes: bool
    scorer: _reward_pb2.Scorer
    def __init__(self, settings_json: _Optional[str] = ..., allow_changes: _Optional[bool] = ..., scorer: _Optional[_Union[_reward_pb2.Scorer, _Mapping]] = ...) -> None: ...

class JobRequest(_message.Message):
    __slots__ = ("job_id",)
    JOB_ID_FIELD_NUMBER: _ClassVar[int]
    job_id: str
    def __init__(self, job_id: _Optional[str] = ...) -> None: ...

class ScaleRequest(_message.Message):
    __slots__ = ("role", "count")
    ROLE_FIELD_NUMBER: _ClassVar[int]
    COUNT_FIELD_NUMBER: _ClassVar[int]
    role: str
    count: int
    def __init__(self, role: _Optional[str] = ..., count: _Optional[int] = ...) -> None: ...

class ScaleReply(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class ChangeRewardRequest(_message.Message):
    __slots__ = ("job_id", "action", "scorer")
    JOB_ID_FIELD_NUMBER: _ClassVar[int]
    ACTION_FIELD_NUMBER: _ClassVar[int]
    SCORER_FIELD_NUMBER: _ClassVar[int]
    job_id: str
    action: str
    scorer: _reward_pb2.Scorer
    def __init__(self, job_id: _Optional[str] = ..., action: _Optional[str] = ..., scorer: _Optional[_Union[_reward_pb2.Scorer, _Mapping]] = ...) -> None: ...

class ChangeRewardReply(_message.Message):
    __slots__ = ("version", "previous", "from_step", "description")
    VERSION_FIELD_NUMBER: _ClassVar[int]
    PREVIOUS_FIELD_NUMBER: _ClassVar[int]
    FROM_STEP_FIELD_NUMBER: _ClassVar[int]
    DESCRIPTION_FIELD_NUMBER: _ClassVar[int]
    version: str
    previous: str
    from_step: int
    description: str
    def __init__(self, version: _Optional[str] = ..., previous: _Optional[str] = ..., from_step: _Optional[int] = ..., description: _Optional[str] = ...) -> None: ...

class ReadRewardsReply(_message.Message):
    __slots__ = ("report_json",)
    REPORT_JSON_FIELD_NUMBER: _ClassVar[int]
    report_json: str
    def __init__(self, report_json: _Optional[str] = ...) -> None: ...

class ReadLogRequest(_message.Message):
    __slots__ = ("job_id", "service", "offset")
    JOB_ID_FIELD_NUMBER: _ClassVar[int]
    SERVICE_FIELD_NUMBER: _ClassVar[int]
    OFFSET_FIELD_NUMBER: _ClassVar[int]
    job_id: str
    service: str
    offset: int
    def __init__(self, job_id: _Optional[str] = ..., service: _Optional[str] = ..., offset: _Optional[int] = ...) -> None: ...

class ReadLogReply(_message.Message):
    __slots__ = ("text", "next_offset", "job")
    TEXT_FIELD_NUMBER: _ClassVar[int]
    NEXT_OFFSET_FIELD_NUMBER: _ClassVar[int]
    JOB_FIELD_NUMBER: _ClassVar[int]
    text: bytes
    next_offset: int
    job: JobStatus
    def __init__(self, text: _Optional[bytes] = ..., next_offset: _Optional[int] = ..., job: _Optional[_Union[JobStatus, _Mapping]] = ...) -> None: ...

class ShutdownRequest(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class ShutdownReply(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...
