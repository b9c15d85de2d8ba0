from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from collections.abc import Iterable as _Iterable, Mapping as _Mapping
from typing import ClassVar as _ClassVar, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class ScoreSample(_message.Message):
    __slots__ = ("completion", "arguments_json", "data_source", "completion_ids", "cut_off", "rendered_prompt", "query", "turns", "environment", "after_reasoning")
    COMPLETION_FIELD_NUMBER: _ClassVar[int]
    ARGUMENTS_JSON_FIELD_NUMBER: _ClassVar[int]
    DATA_SOURCE_FIELD_NUMBER: _ClassVar[int]
    COMPLETION_IDS_FIELD_NUMBER: _ClassVar[int]
    CUT_OFF_FIELD_NUMBER: _ClassVar[int]
    RENDERED_PROMPT_FIELD_NUMBER: _ClassVar[int]
    QUERY_FIELD_NUMBER: _ClassVar[int]
    TURNS_FIELD_NUMBER: _ClassVar[int]
    ENVIRONMENT_FIELD_NUMBER: _ClassVar[int]
    AFTER_REASONING_FIELD_NUMBER: _ClassVar[int]
    completion: str
    arguments_json: str
    data_source: str
    completion_ids: _containers.RepeatedScalarFieldContainer[int]
    cut_off: bool
    rendered_prompt: str
    query: str
    turns: _containers.RepeatedCompositeFieldContainer[Turn]
    environment: Verdict
    after_reasoning: str
    def __init__(self, completion: _Optional[str] = ..., arguments_json: _Optional[str] = ..., data_source: _Optional[str] = ..., completion_ids: _Optional[_Iterable[int]] = ..., cut_off: _Optional[bool] = ..., rendered_prompt: _Optional[str] = ..., query: _Optional[str] = ..., turns: _Optional[_Iterable[_Union[Turn, _Mapping]]] = ..., environment: _Optional[_Union[Verdict, _Mapping]] = ..., after_reasoning: _Optional[str] = ...) -> None: ...

class Turn(_message.Message):
    __slots__ = ("role", "content")
    ROLE_FIELD_NUMBER: _ClassVar[int]
    CONTENT_FIELD_NUMBER: _ClassVar[int]
    role: str
    content: str
    def __init__(self, role: _Optional[str] = ..., content: _Optional[str] = ...) -> None: ...

class ScoreRequest(_message.Message):
    __slots__ = ("job_id", "samples", "version", "step", "last_step", "max_new_tokens")
    JOB_ID_FIELD_NUMBER: _ClassVar[int]
    SAMPLES_FIELD_NUMBER: _ClassVar[int]
    VERSION_FIELD_NUMBER: _ClassVar[int]
    STEP_FIELD_NUMBER: _ClassVar[int]
    LAST_STEP_FIELD_NUMBER: _ClassVar[int]
    MAX_NEW_TOKENS_FIELD_NUMBER: _ClassVar[int]
    job_id: str
    samples: _containers.RepeatedCompositeFieldContainer[ScoreSample]
    version: str
    step: int
    last_step: int
    max_new_tokens: int
    def __init__(self, job_id: _Optional[str] = ..., samples: _Optional[_Iterable[_Union[ScoreSample, _Mapping]]] = ..., version: _Optional[str] = ..., step: _Optional[int] = ..., last_step: _Optional[int] = ..., max_new_tokens: _Optional[int] = ...) -> None: ...

class Verdict(_message.Message):
    __slots__ = ("score", "error", "extras", "abstained")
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
    ABSTAINED_FIELD_NUMBER: _ClassVar[int]
    score: float
    error: str
    extras: _containers.ScalarMap[str, float]
    abstained: bool
    def __init__(self, score: _Optional[float] = ..., error: _Optional[str] = ..., extras: _Optional[_Mapping[str, float]] = ..., abstained: _Optional[bool] = ...) -> None: ...

class ScoreReply(_message.Message):
    __slots__ = ("verdicts", "version")
    VERDICTS_FIELD_NUMBER: _ClassVar[int]
    VERSION_FIELD_NUMBER: _ClassVar[int]
    verdicts: _containers.RepeatedCompositeFieldContainer[Verdict]
    version: str
    def __init__(self, verdicts: _Optional[_Iterable[_Union[Verdict, _Mapping]]] = ..., version: _Optional[str] = ...) -> None: ...

class Part(_message.Message):
    __slots__ = ("name", "kind", "target", "attribute", "source", "modules", "fingerprint", "options_json", "contract", "weight", "data_sources")
    class ModulesEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: bytes
        def __init__(self, key: _Optional[str] = ..., value: _Optional[bytes] = ...) -> None: ...
    NAME_FIELD_NUMBER: _ClassVar[int]
    KIND_FIELD_NUMBER: _ClassVar[int]
    TARGET_FIELD_NUMBER: _ClassVar[int]
    ATTRIBUTE_FIELD_NUMBER: _ClassVar[int]
    SOURCE_FIELD_NUMBER: _ClassVar[int]
    MODULES_FIELD_NUMBER: _ClassVar[int]
    FINGERPRINT_FIELD_NUMBER: _ClassVar[int]
    OPTIONS_JSON_FIELD_NUMBER: _ClassVar[int]
    CONTRACT_FIELD_NUMBER: _ClassVar[int]
    WEIGHT_FIELD_NUMBER: _ClassVar[int]
    DATA_SOURCES_FIELD_NUMBER: _ClassVar[int]
    name: str
    kind: str
    target: str
    attribute: str
    source: bytes
    modules: _containers.ScalarMap[str, bytes]
    fingerprint: str
    options_json: str
    contract: str
    weight: float
    data_sources: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, name: _Optional[str] = ..., kind: _Optional[str] = ..., target: _Optional[str] = ..., attribute: _Optional[str] = ..., source: _Optional[bytes] = ..., modules: _Optional[_Mapping[str, bytes]] = ..., fingerprint: _Optional[str] = ..., options_json: _Optional[str] = ..., contract: _Optional[str] = ..., weight: _Optional[float] = ..., data_sources: _Optional[_Iterable[str]] = ...) -> None: ...

class Scorer(_message.Message):
    __slots__ = ("parts", "version", "environment")
    PARTS_FIELD_NUMBER: _ClassVar[int]
    VERSION_FIELD_NUMBER: _ClassVar[int]
    ENVIRONMENT_FIELD_NUMBER: _ClassVar[int]
    parts: _containers.RepeatedCompositeFieldContainer[Part]
    version: str
    environment: Part
    def __init__(self, parts: _Optional[_Iterable[_Union[Part, _Mapping]]] = ..., version: _Optional[str] = ..., environment: _Optional[_Union[Part, _Mapping]] = ...) -> None: ...

class LoadRewardRequest(_message.Message):
    __slots__ = ("job_id", "argument_names", "data_sources", "workers", "timeout_s", "memory_bytes", "environment", "has_episodes")
    JOB_ID_FIELD_NUMBER: _ClassVar[int]
    ARGUMENT_NAMES_FIELD_NUMBER: _ClassVar[int]
    DATA_SOURCES_FIELD_NUMBER: _ClassVar[int]
    WORKERS_FIELD_NUMBER: _ClassVar[int]
    TIMEOUT_S_FIELD_NUMBER: _ClassVar[int]
    MEMORY_BYTES_FIELD_NUMBER: _ClassVar[int]
    ENVIRONMENT_FIELD_NUMBER: _ClassVar[int]
    HAS_EPISODES_FIELD_NUMBER: _ClassVar[int]
    job_id: str
    argument_names: _containers.RepeatedScalarFieldContainer[str]
    data_sources: _containers.RepeatedScalarFieldContainer[str]
    workers: int
    timeout_s: float
    memory_bytes: int
    environment: Part
    has_episodes: bool
    def __init__(self, job_id: _Optional[str] = ..., argument_names: _Optional[_Iterable[str]] = ..., data_sources: _Optional[_Iterable[str]] = ..., workers: _Optional[int] = ..., timeout_s: _Optional[float] = ..., memory_bytes: _Optional[int] = ..., environment: _Optional[_Union[Part, _Mapping]] = ..., has_episodes: _Optional[bool] = ...) -> None: ...

class LoadRewardReply(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class AddScorerRequest(_message.Message):
    __slots__ = ("job_id", "scorer")
    JOB_ID_FIELD_NUMBER: _ClassVar[int]
    SCORER_FIELD_NUMBER: _ClassVar[int]
    job_id: str
    scorer: Scorer
    def __init__(self, job_id: _Optional[str] = ..., scorer: _Optional[_Union[Scorer, _Mapping]] = ...) -> None: ...

class AddScorerReply(_message.Message):
    __slots__ = ("description", "concurrency", "needs_query")
    DESCRIPTION_FIELD_NUMBER: _ClassVar[int]
    CONCURRENCY_FIELD_NUMBER: _ClassVar[int]
    NEEDS_QUERY_FIELD_NUMBER: _ClassVar[int]
    description: str
    concurrency: int
    needs_query: bool
    def __init__(self, description: _Optional[str] = ..., concurrency: _Optional[int] = ..., needs_query: _Optional[bool] = ...) -> None: ...

class KeepScorersRequest(_message.Message):
    __slots__ = ("job_id", "versions")
    JOB_ID_FIELD_NUMBER: _ClassVar[int]
    VERSIONS_FIELD_NUMBER: _ClassVar[int]
    job_id: str
    versions: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, job_id: _Optional[str] = ..., versions: _Optional[_Iterable[str]] = ...) -> None: ...

class KeepScorersReply(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class Action(_message.Message):
    __slots__ = ("text", "spelled")
    TEXT_FIELD_NUMBER: _ClassVar[int]
    SPELLED_FIELD_NUMBER: _ClassVar[int]
    text: str
    spelled: str
    def __init__(self, text: _Optional[str] = ..., spelled: _Optional[str] = ...) -> None: ...

class PlayRequest(_message.Message):
    __slots__ = ("job_id", "episode", "start", "replies", "actions", "close")
    JOB_ID_FIELD_NUMBER: _ClassVar[int]
    EPISODE_FIELD_NUMBER: _ClassVar[int]
    START_FIELD_NUMBER: _ClassVar[int]
    REPLIES_FIELD_NUMBER: _ClassVar[int]
    ACTIONS_FIELD_NUMBER: _ClassVar[int]
    CLOSE_FIELD_NUMBER: _ClassVar[int]
    job_id: str
    episode: str
    start: ScoreSample
    replies: _containers.RepeatedCompositeFieldContainer[PlayReply]
    actions: _containers.RepeatedCompositeFieldContainer[Action]
    close: bool
    def __init__(self, job_id: _Optional[str] = ..., episode: _Optional[str] = ..., start: _Optional[_Union[ScoreSample, _Mapping]] = ..., replies: _Optional[_Iterable[_Union[PlayReply, _Mapping]]] = ..., actions: _Optional[_Iterable[_Union[Action, _Mapping]]] = ..., close: _Optional[bool] = ...) -> None: ...

class PlayReply(_message.Message):
    __slots__ = ("error", "prompt_json", "feedback", "rendered", "reward", "extras", "done")
    class ExtrasEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: float
        def __init__(self, key: _Optional[str] = ..., value: _Optional[float] = ...) -> None: ...
    ERROR_FIELD_NUMBER: _ClassVar[int]
    PROMPT_JSON_FIELD_NUMBER: _ClassVar[int]
    FEEDBACK_FIELD_NUMBER: _ClassVar[int]
    RENDERED_FIELD_NUMBER: _ClassVar[int]
    REWARD_FIELD_NUMBER: _ClassVar[int]
    EXTRAS_FIELD_NUMBER: _ClassVar[int]
    DONE_FIELD_NUMBER: _ClassVar[int]
    error: str
    prompt_json: str
    feedback: Turn
    rendered: bool
    reward: float
    extras: _containers.ScalarMap[str, float]
    done: bool
    def __init__(self, error: _Optional[str] = ..., prompt_json: _Optional[str] = ..., feedback: _Optional[_Union[Turn, _Mapping]] = ..., rendered: _Optional[bool] = ..., reward: _Optional[float] = ..., extras: _Optional[_Mapping[str, float]] = ..., done: _Optional[bool] = ...) -> None: ...

class UnloadRewardRequest(_message.Message):
    __slots__ = ("job_id",)
    JOB_ID_FIELD_NUMBER: _ClassVar[int]
    job_id: str
    def __init__(self, job_id: _Optional[str] = ...) -> None: ...

class UnloadRewardReply(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...
