from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from collections.abc import Iterable as _Iterable, Mapping as _Mapping
from typing import ClassVar as _ClassVar, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class ApplyObjectRequest(_message.Message):
    __slots__ = ("key", "uid", "digest", "manifest_json", "fencing_token", "must_exist")
    KEY_FIELD_NUMBER: _ClassVar[int]
    UID_FIELD_NUMBER: _ClassVar[int]
    DIGEST_FIELD_NUMBER: _ClassVar[int]
    MANIFEST_JSON_FIELD_NUMBER: _ClassVar[int]
    FENCING_TOKEN_FIELD_NUMBER: _ClassVar[int]
    MUST_EXIST_FIELD_NUMBER: _ClassVar[int]
    key: str
    uid: str
    digest: str
    manifest_json: str
    fencing_token: int
    must_exist: bool
    def __init__(self, key: _Optional[str] = ..., uid: _Optional[str] = ..., digest: _Optional[str] = ..., manifest_json: _Optional[str] = ..., fencing_token: _Optional[int] = ..., must_exist: _Optional[bool] = ...) -> None: ...

class ApplyObjectResponse(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class DeleteObjectRequest(_message.Message):
    __slots__ = ("key", "fencing_token")
    KEY_FIELD_NUMBER: _ClassVar[int]
    FENCING_TOKEN_FIELD_NUMBER: _ClassVar[int]
    key: str
    fencing_token: int
    def __init__(self, key: _Optional[str] = ..., fencing_token: _Optional[int] = ...) -> None: ...

class DeleteObjectResponse(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class WatchObjectsRequest(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class WatchObjectsResponse(_message.Message):
    __slots__ = ("objects", "removed", "snapshot_complete")
    OBJECTS_FIELD_NUMBER: _ClassVar[int]
    REMOVED_FIELD_NUMBER: _ClassVar[int]
    SNAPSHOT_COMPLETE_FIELD_NUMBER: _ClassVar[int]
    objects: _containers.RepeatedCompositeFieldContainer[ObjectStatus]
    removed: _containers.RepeatedScalarFieldContainer[str]
    snapshot_complete: bool
    def __init__(self, objects: _Optional[_Iterable[_Union[ObjectStatus, _Mapping]]] = ..., removed: _Optional[_Iterable[str]] = ..., snapshot_complete: _Optional[bool] = ...) -> None: ...

class ObjectStatus(_message.Message):
    __slots__ = ("key", "digest", "state", "warning")
    KEY_FIELD_NUMBER: _ClassVar[int]
    DIGEST_FIELD_NUMBER: _ClassVar[int]
    STATE_FIELD_NUMBER: _ClassVar[int]
    WARNING_FIELD_NUMBER: _ClassVar[int]
    key: str
    digest: str
    state: str
    warning: str
    def __init__(self, key: _Optional[str] = ..., digest: _Optional[str] = ..., state: _Optional[str] = ..., warning: _Optional[str] = ...) -> None: ...
