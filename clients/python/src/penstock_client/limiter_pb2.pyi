from google.protobuf import duration_pb2 as _duration_pb2
from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class Entry(_message.Message):
    __slots__ = ("key", "value")
    KEY_FIELD_NUMBER: _ClassVar[int]
    VALUE_FIELD_NUMBER: _ClassVar[int]
    key: str
    value: str
    def __init__(self, key: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...

class Descriptor(_message.Message):
    __slots__ = ("entries", "cost", "refund")
    ENTRIES_FIELD_NUMBER: _ClassVar[int]
    COST_FIELD_NUMBER: _ClassVar[int]
    REFUND_FIELD_NUMBER: _ClassVar[int]
    entries: _containers.RepeatedCompositeFieldContainer[Entry]
    cost: int
    refund: bool
    def __init__(self, entries: _Optional[_Iterable[_Union[Entry, _Mapping]]] = ..., cost: _Optional[int] = ..., refund: bool = ...) -> None: ...

class CheckRequest(_message.Message):
    __slots__ = ("domain", "descriptors", "no_wait", "amounts", "for_http", "request_id")
    class AmountsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: int
        def __init__(self, key: _Optional[str] = ..., value: _Optional[int] = ...) -> None: ...
    DOMAIN_FIELD_NUMBER: _ClassVar[int]
    DESCRIPTORS_FIELD_NUMBER: _ClassVar[int]
    NO_WAIT_FIELD_NUMBER: _ClassVar[int]
    AMOUNTS_FIELD_NUMBER: _ClassVar[int]
    FOR_HTTP_FIELD_NUMBER: _ClassVar[int]
    REQUEST_ID_FIELD_NUMBER: _ClassVar[int]
    domain: str
    descriptors: _containers.RepeatedCompositeFieldContainer[Descriptor]
    no_wait: bool
    amounts: _containers.ScalarMap[str, int]
    for_http: bool
    request_id: str
    def __init__(self, domain: _Optional[str] = ..., descriptors: _Optional[_Iterable[_Union[Descriptor, _Mapping]]] = ..., no_wait: bool = ..., amounts: _Optional[_Mapping[str, int]] = ..., for_http: bool = ..., request_id: _Optional[str] = ...) -> None: ...

class CheckResponse(_message.Message):
    __slots__ = ("allowed", "retry_after", "delay", "reservation", "degraded", "limits", "shadows", "unmatched", "hold", "headers", "denial_body", "denial_content_type")
    class HeadersEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: str
        def __init__(self, key: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...
    ALLOWED_FIELD_NUMBER: _ClassVar[int]
    RETRY_AFTER_FIELD_NUMBER: _ClassVar[int]
    DELAY_FIELD_NUMBER: _ClassVar[int]
    RESERVATION_FIELD_NUMBER: _ClassVar[int]
    DEGRADED_FIELD_NUMBER: _ClassVar[int]
    LIMITS_FIELD_NUMBER: _ClassVar[int]
    SHADOWS_FIELD_NUMBER: _ClassVar[int]
    UNMATCHED_FIELD_NUMBER: _ClassVar[int]
    HOLD_FIELD_NUMBER: _ClassVar[int]
    HEADERS_FIELD_NUMBER: _ClassVar[int]
    DENIAL_BODY_FIELD_NUMBER: _ClassVar[int]
    DENIAL_CONTENT_TYPE_FIELD_NUMBER: _ClassVar[int]
    allowed: bool
    retry_after: _duration_pb2.Duration
    delay: _duration_pb2.Duration
    reservation: str
    degraded: bool
    limits: _containers.RepeatedCompositeFieldContainer[LimitStatus]
    shadows: _containers.RepeatedCompositeFieldContainer[LimitStatus]
    unmatched: _containers.RepeatedScalarFieldContainer[int]
    hold: _duration_pb2.Duration
    headers: _containers.ScalarMap[str, str]
    denial_body: str
    denial_content_type: str
    def __init__(self, allowed: bool = ..., retry_after: _Optional[_Union[_duration_pb2.Duration, _Mapping]] = ..., delay: _Optional[_Union[_duration_pb2.Duration, _Mapping]] = ..., reservation: _Optional[str] = ..., degraded: bool = ..., limits: _Optional[_Iterable[_Union[LimitStatus, _Mapping]]] = ..., shadows: _Optional[_Iterable[_Union[LimitStatus, _Mapping]]] = ..., unmatched: _Optional[_Iterable[int]] = ..., hold: _Optional[_Union[_duration_pb2.Duration, _Mapping]] = ..., headers: _Optional[_Mapping[str, str]] = ..., denial_body: _Optional[str] = ..., denial_content_type: _Optional[str] = ...) -> None: ...

class LimitStatus(_message.Message):
    __slots__ = ("descriptor_index", "name", "algorithm", "allowed", "limit", "remaining", "reset_after", "retry_after", "blocked", "used", "shortage", "credit")
    DESCRIPTOR_INDEX_FIELD_NUMBER: _ClassVar[int]
    NAME_FIELD_NUMBER: _ClassVar[int]
    ALGORITHM_FIELD_NUMBER: _ClassVar[int]
    ALLOWED_FIELD_NUMBER: _ClassVar[int]
    LIMIT_FIELD_NUMBER: _ClassVar[int]
    REMAINING_FIELD_NUMBER: _ClassVar[int]
    RESET_AFTER_FIELD_NUMBER: _ClassVar[int]
    RETRY_AFTER_FIELD_NUMBER: _ClassVar[int]
    BLOCKED_FIELD_NUMBER: _ClassVar[int]
    USED_FIELD_NUMBER: _ClassVar[int]
    SHORTAGE_FIELD_NUMBER: _ClassVar[int]
    CREDIT_FIELD_NUMBER: _ClassVar[int]
    descriptor_index: int
    name: str
    algorithm: str
    allowed: bool
    limit: int
    remaining: int
    reset_after: _duration_pb2.Duration
    retry_after: _duration_pb2.Duration
    blocked: bool
    used: int
    shortage: str
    credit: int
    def __init__(self, descriptor_index: _Optional[int] = ..., name: _Optional[str] = ..., algorithm: _Optional[str] = ..., allowed: bool = ..., limit: _Optional[int] = ..., remaining: _Optional[int] = ..., reset_after: _Optional[_Union[_duration_pb2.Duration, _Mapping]] = ..., retry_after: _Optional[_Union[_duration_pb2.Duration, _Mapping]] = ..., blocked: bool = ..., used: _Optional[int] = ..., shortage: _Optional[str] = ..., credit: _Optional[int] = ...) -> None: ...

class SettleRequest(_message.Message):
    __slots__ = ("reservation", "cost", "amounts", "overloaded", "status", "pause")
    class AmountsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: int
        def __init__(self, key: _Optional[str] = ..., value: _Optional[int] = ...) -> None: ...
    RESERVATION_FIELD_NUMBER: _ClassVar[int]
    COST_FIELD_NUMBER: _ClassVar[int]
    AMOUNTS_FIELD_NUMBER: _ClassVar[int]
    OVERLOADED_FIELD_NUMBER: _ClassVar[int]
    STATUS_FIELD_NUMBER: _ClassVar[int]
    PAUSE_FIELD_NUMBER: _ClassVar[int]
    reservation: str
    cost: int
    amounts: _containers.ScalarMap[str, int]
    overloaded: bool
    status: int
    pause: _duration_pb2.Duration
    def __init__(self, reservation: _Optional[str] = ..., cost: _Optional[int] = ..., amounts: _Optional[_Mapping[str, int]] = ..., overloaded: bool = ..., status: _Optional[int] = ..., pause: _Optional[_Union[_duration_pb2.Duration, _Mapping]] = ...) -> None: ...

class SettleResponse(_message.Message):
    __slots__ = ("settled", "state", "warning")
    SETTLED_FIELD_NUMBER: _ClassVar[int]
    STATE_FIELD_NUMBER: _ClassVar[int]
    WARNING_FIELD_NUMBER: _ClassVar[int]
    settled: bool
    state: str
    warning: str
    def __init__(self, settled: bool = ..., state: _Optional[str] = ..., warning: _Optional[str] = ...) -> None: ...

class RenewRequest(_message.Message):
    __slots__ = ("reservation",)
    RESERVATION_FIELD_NUMBER: _ClassVar[int]
    reservation: str
    def __init__(self, reservation: _Optional[str] = ...) -> None: ...

class RenewResponse(_message.Message):
    __slots__ = ("renewed",)
    RENEWED_FIELD_NUMBER: _ClassVar[int]
    renewed: bool
    def __init__(self, renewed: bool = ...) -> None: ...
