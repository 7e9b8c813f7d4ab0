from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from collections.abc import Mapping as _Mapping
from typing import ClassVar as _ClassVar, Optional as _Optional

DESCRIPTOR: _descriptor.FileDescriptor

class SetServiceLinksRequest(_message.Message):
    __slots__ = ("namespace", "variables", "fencing_token")
    class VariablesEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: str
        def __init__(self, key: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...
    NAMESPACE_FIELD_NUMBER: _ClassVar[int]
    VARIABLES_FIELD_NUMBER: _ClassVar[int]
    FENCING_TOKEN_FIELD_NUMBER: _ClassVar[int]
    namespace: str
    variables: _containers.ScalarMap[str, str]
    fencing_token: int
    def __init__(self, namespace: _Optional[str] = ..., variables: _Optional[_Mapping[str, str]] = ..., fencing_token: _Optional[int] = ...) -> None: ...

class SetServiceLinksResponse(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...
