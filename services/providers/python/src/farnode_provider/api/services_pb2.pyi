import datetime

from google.protobuf import duration_pb2 as _duration_pb2
from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from collections.abc import Iterable as _Iterable, Mapping as _Mapping
from typing import ClassVar as _ClassVar, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class UpdateServicesRequest(_message.Message):
    __slots__ = ("services", "removed", "inventory", "fencing_token")
    SERVICES_FIELD_NUMBER: _ClassVar[int]
    REMOVED_FIELD_NUMBER: _ClassVar[int]
    INVENTORY_FIELD_NUMBER: _ClassVar[int]
    FENCING_TOKEN_FIELD_NUMBER: _ClassVar[int]
    services: _containers.RepeatedCompositeFieldContainer[ClusterService]
    removed: _containers.RepeatedScalarFieldContainer[str]
    inventory: ServiceInventory
    fencing_token: int
    def __init__(self, services: _Optional[_Iterable[_Union[ClusterService, _Mapping]]] = ..., removed: _Optional[_Iterable[str]] = ..., inventory: _Optional[_Union[ServiceInventory, _Mapping]] = ..., fencing_token: _Optional[int] = ...) -> None: ...

class UpdateServicesResponse(_message.Message):
    __slots__ = ("problems",)
    class ProblemsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: str
        def __init__(self, key: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...
    PROBLEMS_FIELD_NUMBER: _ClassVar[int]
    problems: _containers.ScalarMap[str, str]
    def __init__(self, problems: _Optional[_Mapping[str, str]] = ...) -> None: ...

class ServiceInventory(_message.Message):
    __slots__ = ("keys", "cluster_domain")
    KEYS_FIELD_NUMBER: _ClassVar[int]
    CLUSTER_DOMAIN_FIELD_NUMBER: _ClassVar[int]
    keys: _containers.RepeatedScalarFieldContainer[str]
    cluster_domain: str
    def __init__(self, keys: _Optional[_Iterable[str]] = ..., cluster_domain: _Optional[str] = ...) -> None: ...

class ClusterService(_message.Message):
    __slots__ = ("namespace", "name", "cluster_ips", "external_name", "ports", "session_affinity", "internal_traffic_local", "external_traffic_local", "slices")
    NAMESPACE_FIELD_NUMBER: _ClassVar[int]
    NAME_FIELD_NUMBER: _ClassVar[int]
    CLUSTER_IPS_FIELD_NUMBER: _ClassVar[int]
    EXTERNAL_NAME_FIELD_NUMBER: _ClassVar[int]
    PORTS_FIELD_NUMBER: _ClassVar[int]
    SESSION_AFFINITY_FIELD_NUMBER: _ClassVar[int]
    INTERNAL_TRAFFIC_LOCAL_FIELD_NUMBER: _ClassVar[int]
    EXTERNAL_TRAFFIC_LOCAL_FIELD_NUMBER: _ClassVar[int]
    SLICES_FIELD_NUMBER: _ClassVar[int]
    namespace: str
    name: str
    cluster_ips: _containers.RepeatedScalarFieldContainer[str]
    external_name: str
    ports: _containers.RepeatedCompositeFieldContainer[ClusterServicePort]
    session_affinity: _duration_pb2.Duration
    internal_traffic_local: bool
    external_traffic_local: bool
    slices: _containers.RepeatedCompositeFieldContainer[ClusterServiceSlice]
    def __init__(self, namespace: _Optional[str] = ..., name: _Optional[str] = ..., cluster_ips: _Optional[_Iterable[str]] = ..., external_name: _Optional[str] = ..., ports: _Optional[_Iterable[_Union[ClusterServicePort, _Mapping]]] = ..., session_affinity: _Optional[_Union[datetime.timedelta, _duration_pb2.Duration, _Mapping]] = ..., internal_traffic_local: _Optional[bool] = ..., external_traffic_local: _Optional[bool] = ..., slices: _Optional[_Iterable[_Union[ClusterServiceSlice, _Mapping]]] = ...) -> None: ...

class ClusterServicePort(_message.Message):
    __slots__ = ("name", "protocol", "port", "node_port")
    NAME_FIELD_NUMBER: _ClassVar[int]
    PROTOCOL_FIELD_NUMBER: _ClassVar[int]
    PORT_FIELD_NUMBER: _ClassVar[int]
    NODE_PORT_FIELD_NUMBER: _ClassVar[int]
    name: str
    protocol: str
    port: int
    node_port: int
    def __init__(self, name: _Optional[str] = ..., protocol: _Optional[str] = ..., port: _Optional[int] = ..., node_port: _Optional[int] = ...) -> None: ...

class ClusterServiceSlice(_message.Message):
    __slots__ = ("ports", "endpoints")
    PORTS_FIELD_NUMBER: _ClassVar[int]
    ENDPOINTS_FIELD_NUMBER: _ClassVar[int]
    ports: _containers.RepeatedCompositeFieldContainer[ClusterServicePort]
    endpoints: _containers.RepeatedCompositeFieldContainer[ClusterServiceEndpoint]
    def __init__(self, ports: _Optional[_Iterable[_Union[ClusterServicePort, _Mapping]]] = ..., endpoints: _Optional[_Iterable[_Union[ClusterServiceEndpoint, _Mapping]]] = ...) -> None: ...

class ClusterServiceEndpoint(_message.Message):
    __slots__ = ("address", "hostname", "node_name", "ready", "draining")
    ADDRESS_FIELD_NUMBER: _ClassVar[int]
    HOSTNAME_FIELD_NUMBER: _ClassVar[int]
    NODE_NAME_FIELD_NUMBER: _ClassVar[int]
    READY_FIELD_NUMBER: _ClassVar[int]
    DRAINING_FIELD_NUMBER: _ClassVar[int]
    address: str
    hostname: str
    node_name: str
    ready: bool
    draining: bool
    def __init__(self, address: _Optional[str] = ..., hostname: _Optional[str] = ..., node_name: _Optional[str] = ..., ready: _Optional[bool] = ..., draining: _Optional[bool] = ...) -> None: ...
