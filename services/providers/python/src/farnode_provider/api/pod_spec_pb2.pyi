import datetime

from google.protobuf import duration_pb2 as _duration_pb2
from google.protobuf.internal import containers as _containers
from google.protobuf.internal import enum_type_wrapper as _enum_type_wrapper
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from collections.abc import Iterable as _Iterable, Mapping as _Mapping
from typing import ClassVar as _ClassVar, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class RestartPolicy(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    RESTART_POLICY_UNSPECIFIED: _ClassVar[RestartPolicy]
    RESTART_POLICY_ALWAYS: _ClassVar[RestartPolicy]
    RESTART_POLICY_ON_FAILURE: _ClassVar[RestartPolicy]
    RESTART_POLICY_NEVER: _ClassVar[RestartPolicy]
RESTART_POLICY_UNSPECIFIED: RestartPolicy
RESTART_POLICY_ALWAYS: RestartPolicy
RESTART_POLICY_ON_FAILURE: RestartPolicy
RESTART_POLICY_NEVER: RestartPolicy

class Pod(_message.Message):
    __slots__ = ("uid", "namespace", "name", "node_name", "labels", "annotations", "containers", "restart_policy", "termination_grace_period", "manifest_json", "init_containers", "volumes", "image_pull_secrets", "dns", "hostname", "pod_ip_placeholder", "pod_ips_placeholder", "host_aliases", "claims", "api_server", "node_taints", "service_links", "ephemeral_containers", "host_names", "node_labels")
    class LabelsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: str
        def __init__(self, key: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...
    class AnnotationsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: str
        def __init__(self, key: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...
    UID_FIELD_NUMBER: _ClassVar[int]
    NAMESPACE_FIELD_NUMBER: _ClassVar[int]
    NAME_FIELD_NUMBER: _ClassVar[int]
    NODE_NAME_FIELD_NUMBER: _ClassVar[int]
    LABELS_FIELD_NUMBER: _ClassVar[int]
    ANNOTATIONS_FIELD_NUMBER: _ClassVar[int]
    CONTAINERS_FIELD_NUMBER: _ClassVar[int]
    RESTART_POLICY_FIELD_NUMBER: _ClassVar[int]
    TERMINATION_GRACE_PERIOD_FIELD_NUMBER: _ClassVar[int]
    MANIFEST_JSON_FIELD_NUMBER: _ClassVar[int]
    INIT_CONTAINERS_FIELD_NUMBER: _ClassVar[int]
    VOLUMES_FIELD_NUMBER: _ClassVar[int]
    IMAGE_PULL_SECRETS_FIELD_NUMBER: _ClassVar[int]
    DNS_FIELD_NUMBER: _ClassVar[int]
    HOSTNAME_FIELD_NUMBER: _ClassVar[int]
    POD_IP_PLACEHOLDER_FIELD_NUMBER: _ClassVar[int]
    POD_IPS_PLACEHOLDER_FIELD_NUMBER: _ClassVar[int]
    HOST_ALIASES_FIELD_NUMBER: _ClassVar[int]
    CLAIMS_FIELD_NUMBER: _ClassVar[int]
    API_SERVER_FIELD_NUMBER: _ClassVar[int]
    NODE_TAINTS_FIELD_NUMBER: _ClassVar[int]
    SERVICE_LINKS_FIELD_NUMBER: _ClassVar[int]
    EPHEMERAL_CONTAINERS_FIELD_NUMBER: _ClassVar[int]
    HOST_NAMES_FIELD_NUMBER: _ClassVar[int]
    NODE_LABELS_FIELD_NUMBER: _ClassVar[int]
    uid: str
    namespace: str
    name: str
    node_name: str
    labels: _containers.ScalarMap[str, str]
    annotations: _containers.ScalarMap[str, str]
    containers: _containers.RepeatedCompositeFieldContainer[Container]
    restart_policy: RestartPolicy
    termination_grace_period: _duration_pb2.Duration
    manifest_json: str
    init_containers: _containers.RepeatedCompositeFieldContainer[Container]
    volumes: _containers.RepeatedCompositeFieldContainer[Volume]
    image_pull_secrets: _containers.RepeatedCompositeFieldContainer[ImagePullSecret]
    dns: Dns
    hostname: str
    pod_ip_placeholder: str
    pod_ips_placeholder: str
    host_aliases: _containers.RepeatedScalarFieldContainer[str]
    claims: _containers.RepeatedScalarFieldContainer[str]
    api_server: str
    node_taints: _containers.RepeatedScalarFieldContainer[str]
    service_links: bool
    ephemeral_containers: _containers.RepeatedCompositeFieldContainer[Container]
    host_names: HostNames
    node_labels: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, uid: _Optional[str] = ..., namespace: _Optional[str] = ..., name: _Optional[str] = ..., node_name: _Optional[str] = ..., labels: _Optional[_Mapping[str, str]] = ..., annotations: _Optional[_Mapping[str, str]] = ..., containers: _Optional[_Iterable[_Union[Container, _Mapping]]] = ..., restart_policy: _Optional[_Union[RestartPolicy, str]] = ..., termination_grace_period: _Optional[_Union[datetime.timedelta, _duration_pb2.Duration, _Mapping]] = ..., manifest_json: _Optional[str] = ..., init_containers: _Optional[_Iterable[_Union[Container, _Mapping]]] = ..., volumes: _Optional[_Iterable[_Union[Volume, _Mapping]]] = ..., image_pull_secrets: _Optional[_Iterable[_Union[ImagePullSecret, _Mapping]]] = ..., dns: _Optional[_Union[Dns, _Mapping]] = ..., hostname: _Optional[str] = ..., pod_ip_placeholder: _Optional[str] = ..., pod_ips_placeholder: _Optional[str] = ..., host_aliases: _Optional[_Iterable[str]] = ..., claims: _Optional[_Iterable[str]] = ..., api_server: _Optional[str] = ..., node_taints: _Optional[_Iterable[str]] = ..., service_links: _Optional[bool] = ..., ephemeral_containers: _Optional[_Iterable[_Union[Container, _Mapping]]] = ..., host_names: _Optional[_Union[HostNames, _Mapping]] = ..., node_labels: _Optional[_Iterable[str]] = ...) -> None: ...

class HostNames(_message.Message):
    __slots__ = ("kernel", "hosts_file")
    KERNEL_FIELD_NUMBER: _ClassVar[int]
    HOSTS_FILE_FIELD_NUMBER: _ClassVar[int]
    kernel: str
    hosts_file: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, kernel: _Optional[str] = ..., hosts_file: _Optional[_Iterable[str]] = ...) -> None: ...

class Volume(_message.Message):
    __slots__ = ("name", "type", "files", "unresolved")
    NAME_FIELD_NUMBER: _ClassVar[int]
    TYPE_FIELD_NUMBER: _ClassVar[int]
    FILES_FIELD_NUMBER: _ClassVar[int]
    UNRESOLVED_FIELD_NUMBER: _ClassVar[int]
    name: str
    type: str
    files: _containers.RepeatedCompositeFieldContainer[File]
    unresolved: bool
    def __init__(self, name: _Optional[str] = ..., type: _Optional[str] = ..., files: _Optional[_Iterable[_Union[File, _Mapping]]] = ..., unresolved: _Optional[bool] = ...) -> None: ...

class File(_message.Message):
    __slots__ = ("path", "content", "mode")
    PATH_FIELD_NUMBER: _ClassVar[int]
    CONTENT_FIELD_NUMBER: _ClassVar[int]
    MODE_FIELD_NUMBER: _ClassVar[int]
    path: str
    content: bytes
    mode: int
    def __init__(self, path: _Optional[str] = ..., content: _Optional[bytes] = ..., mode: _Optional[int] = ...) -> None: ...

class ImagePullSecret(_message.Message):
    __slots__ = ("name", "docker_config_json")
    NAME_FIELD_NUMBER: _ClassVar[int]
    DOCKER_CONFIG_JSON_FIELD_NUMBER: _ClassVar[int]
    name: str
    docker_config_json: str
    def __init__(self, name: _Optional[str] = ..., docker_config_json: _Optional[str] = ...) -> None: ...

class Dns(_message.Message):
    __slots__ = ("nameservers", "searches", "options", "extends_host", "append_host_searches", "own_nameserver")
    NAMESERVERS_FIELD_NUMBER: _ClassVar[int]
    SEARCHES_FIELD_NUMBER: _ClassVar[int]
    OPTIONS_FIELD_NUMBER: _ClassVar[int]
    EXTENDS_HOST_FIELD_NUMBER: _ClassVar[int]
    APPEND_HOST_SEARCHES_FIELD_NUMBER: _ClassVar[int]
    OWN_NAMESERVER_FIELD_NUMBER: _ClassVar[int]
    nameservers: _containers.RepeatedScalarFieldContainer[str]
    searches: _containers.RepeatedScalarFieldContainer[str]
    options: _containers.RepeatedScalarFieldContainer[str]
    extends_host: bool
    append_host_searches: bool
    own_nameserver: bool
    def __init__(self, nameservers: _Optional[_Iterable[str]] = ..., searches: _Optional[_Iterable[str]] = ..., options: _Optional[_Iterable[str]] = ..., extends_host: _Optional[bool] = ..., append_host_searches: _Optional[bool] = ..., own_nameserver: _Optional[bool] = ...) -> None: ...

class Container(_message.Message):
    __slots__ = ("name", "image", "command", "args", "env", "working_dir", "requests", "limits", "unresolved", "sidecar", "mounts", "startup_probe", "readiness_probe", "liveness_probe", "post_start", "pre_stop", "termination_message_path", "termination_message_from_logs", "stdin", "stdin_once", "tty", "target", "restart_policy", "restart_rules", "restart_on_resize", "unresolved_message", "file_variables")
    class RequestsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: str
        def __init__(self, key: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...
    class LimitsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: str
        def __init__(self, key: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...
    NAME_FIELD_NUMBER: _ClassVar[int]
    IMAGE_FIELD_NUMBER: _ClassVar[int]
    COMMAND_FIELD_NUMBER: _ClassVar[int]
    ARGS_FIELD_NUMBER: _ClassVar[int]
    ENV_FIELD_NUMBER: _ClassVar[int]
    WORKING_DIR_FIELD_NUMBER: _ClassVar[int]
    REQUESTS_FIELD_NUMBER: _ClassVar[int]
    LIMITS_FIELD_NUMBER: _ClassVar[int]
    UNRESOLVED_FIELD_NUMBER: _ClassVar[int]
    SIDECAR_FIELD_NUMBER: _ClassVar[int]
    MOUNTS_FIELD_NUMBER: _ClassVar[int]
    STARTUP_PROBE_FIELD_NUMBER: _ClassVar[int]
    READINESS_PROBE_FIELD_NUMBER: _ClassVar[int]
    LIVENESS_PROBE_FIELD_NUMBER: _ClassVar[int]
    POST_START_FIELD_NUMBER: _ClassVar[int]
    PRE_STOP_FIELD_NUMBER: _ClassVar[int]
    TERMINATION_MESSAGE_PATH_FIELD_NUMBER: _ClassVar[int]
    TERMINATION_MESSAGE_FROM_LOGS_FIELD_NUMBER: _ClassVar[int]
    STDIN_FIELD_NUMBER: _ClassVar[int]
    STDIN_ONCE_FIELD_NUMBER: _ClassVar[int]
    TTY_FIELD_NUMBER: _ClassVar[int]
    TARGET_FIELD_NUMBER: _ClassVar[int]
    RESTART_POLICY_FIELD_NUMBER: _ClassVar[int]
    RESTART_RULES_FIELD_NUMBER: _ClassVar[int]
    RESTART_ON_RESIZE_FIELD_NUMBER: _ClassVar[int]
    UNRESOLVED_MESSAGE_FIELD_NUMBER: _ClassVar[int]
    FILE_VARIABLES_FIELD_NUMBER: _ClassVar[int]
    name: str
    image: str
    command: _containers.RepeatedScalarFieldContainer[str]
    args: _containers.RepeatedScalarFieldContainer[str]
    env: _containers.RepeatedCompositeFieldContainer[EnvVar]
    working_dir: str
    requests: _containers.ScalarMap[str, str]
    limits: _containers.ScalarMap[str, str]
    unresolved: bool
    sidecar: bool
    mounts: _containers.RepeatedCompositeFieldContainer[Mount]
    startup_probe: Probe
    readiness_probe: Probe
    liveness_probe: Probe
    post_start: Action
    pre_stop: Action
    termination_message_path: str
    termination_message_from_logs: bool
    stdin: bool
    stdin_once: bool
    tty: bool
    target: str
    restart_policy: RestartPolicy
    restart_rules: _containers.RepeatedCompositeFieldContainer[RestartRule]
    restart_on_resize: _containers.RepeatedScalarFieldContainer[str]
    unresolved_message: str
    file_variables: _containers.RepeatedCompositeFieldContainer[FileVariable]
    def __init__(self, name: _Optional[str] = ..., image: _Optional[str] = ..., command: _Optional[_Iterable[str]] = ..., args: _Optional[_Iterable[str]] = ..., env: _Optional[_Iterable[_Union[EnvVar, _Mapping]]] = ..., working_dir: _Optional[str] = ..., requests: _Optional[_Mapping[str, str]] = ..., limits: _Optional[_Mapping[str, str]] = ..., unresolved: _Optional[bool] = ..., sidecar: _Optional[bool] = ..., mounts: _Optional[_Iterable[_Union[Mount, _Mapping]]] = ..., startup_probe: _Optional[_Union[Probe, _Mapping]] = ..., readiness_probe: _Optional[_Union[Probe, _Mapping]] = ..., liveness_probe: _Optional[_Union[Probe, _Mapping]] = ..., post_start: _Optional[_Union[Action, _Mapping]] = ..., pre_stop: _Optional[_Union[Action, _Mapping]] = ..., termination_message_path: _Optional[str] = ..., termination_message_from_logs: _Optional[bool] = ..., stdin: _Optional[bool] = ..., stdin_once: _Optional[bool] = ..., tty: _Optional[bool] = ..., target: _Optional[str] = ..., restart_policy: _Optional[_Union[RestartPolicy, str]] = ..., restart_rules: _Optional[_Iterable[_Union[RestartRule, _Mapping]]] = ..., restart_on_resize: _Optional[_Iterable[str]] = ..., unresolved_message: _Optional[str] = ..., file_variables: _Optional[_Iterable[_Union[FileVariable, _Mapping]]] = ...) -> None: ...

class RestartRule(_message.Message):
    __slots__ = ("exit_codes", "negated")
    EXIT_CODES_FIELD_NUMBER: _ClassVar[int]
    NEGATED_FIELD_NUMBER: _ClassVar[int]
    exit_codes: _containers.RepeatedScalarFieldContainer[int]
    negated: bool
    def __init__(self, exit_codes: _Optional[_Iterable[int]] = ..., negated: _Optional[bool] = ...) -> None: ...

class FileVariable(_message.Message):
    __slots__ = ("placeholder", "name", "volume", "path", "key", "optional", "fallback")
    PLACEHOLDER_FIELD_NUMBER: _ClassVar[int]
    NAME_FIELD_NUMBER: _ClassVar[int]
    VOLUME_FIELD_NUMBER: _ClassVar[int]
    PATH_FIELD_NUMBER: _ClassVar[int]
    KEY_FIELD_NUMBER: _ClassVar[int]
    OPTIONAL_FIELD_NUMBER: _ClassVar[int]
    FALLBACK_FIELD_NUMBER: _ClassVar[int]
    placeholder: str
    name: str
    volume: str
    path: str
    key: str
    optional: bool
    fallback: EnvVar
    def __init__(self, placeholder: _Optional[str] = ..., name: _Optional[str] = ..., volume: _Optional[str] = ..., path: _Optional[str] = ..., key: _Optional[str] = ..., optional: _Optional[bool] = ..., fallback: _Optional[_Union[EnvVar, _Mapping]] = ...) -> None: ...

class Mount(_message.Message):
    __slots__ = ("volume", "path", "sub_path", "read_only")
    VOLUME_FIELD_NUMBER: _ClassVar[int]
    PATH_FIELD_NUMBER: _ClassVar[int]
    SUB_PATH_FIELD_NUMBER: _ClassVar[int]
    READ_ONLY_FIELD_NUMBER: _ClassVar[int]
    volume: str
    path: str
    sub_path: str
    read_only: bool
    def __init__(self, volume: _Optional[str] = ..., path: _Optional[str] = ..., sub_path: _Optional[str] = ..., read_only: _Optional[bool] = ...) -> None: ...

class Probe(_message.Message):
    __slots__ = ("action", "initial_delay", "period", "timeout", "success_threshold", "failure_threshold", "termination_grace_period")
    ACTION_FIELD_NUMBER: _ClassVar[int]
    INITIAL_DELAY_FIELD_NUMBER: _ClassVar[int]
    PERIOD_FIELD_NUMBER: _ClassVar[int]
    TIMEOUT_FIELD_NUMBER: _ClassVar[int]
    SUCCESS_THRESHOLD_FIELD_NUMBER: _ClassVar[int]
    FAILURE_THRESHOLD_FIELD_NUMBER: _ClassVar[int]
    TERMINATION_GRACE_PERIOD_FIELD_NUMBER: _ClassVar[int]
    action: Action
    initial_delay: _duration_pb2.Duration
    period: _duration_pb2.Duration
    timeout: _duration_pb2.Duration
    success_threshold: int
    failure_threshold: int
    termination_grace_period: _duration_pb2.Duration
    def __init__(self, action: _Optional[_Union[Action, _Mapping]] = ..., initial_delay: _Optional[_Union[datetime.timedelta, _duration_pb2.Duration, _Mapping]] = ..., period: _Optional[_Union[datetime.timedelta, _duration_pb2.Duration, _Mapping]] = ..., timeout: _Optional[_Union[datetime.timedelta, _duration_pb2.Duration, _Mapping]] = ..., success_threshold: _Optional[int] = ..., failure_threshold: _Optional[int] = ..., termination_grace_period: _Optional[_Union[datetime.timedelta, _duration_pb2.Duration, _Mapping]] = ...) -> None: ...

class Action(_message.Message):
    __slots__ = ("exec", "http", "tcp", "grpc", "sleep")
    EXEC_FIELD_NUMBER: _ClassVar[int]
    HTTP_FIELD_NUMBER: _ClassVar[int]
    TCP_FIELD_NUMBER: _ClassVar[int]
    GRPC_FIELD_NUMBER: _ClassVar[int]
    SLEEP_FIELD_NUMBER: _ClassVar[int]
    exec: ExecAction
    http: HttpAction
    tcp: TcpAction
    grpc: GrpcAction
    sleep: _duration_pb2.Duration
    def __init__(self, exec: _Optional[_Union[ExecAction, _Mapping]] = ..., http: _Optional[_Union[HttpAction, _Mapping]] = ..., tcp: _Optional[_Union[TcpAction, _Mapping]] = ..., grpc: _Optional[_Union[GrpcAction, _Mapping]] = ..., sleep: _Optional[_Union[datetime.timedelta, _duration_pb2.Duration, _Mapping]] = ...) -> None: ...

class ExecAction(_message.Message):
    __slots__ = ("command",)
    COMMAND_FIELD_NUMBER: _ClassVar[int]
    command: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, command: _Optional[_Iterable[str]] = ...) -> None: ...

class HttpAction(_message.Message):
    __slots__ = ("host", "port", "path", "https", "headers")
    HOST_FIELD_NUMBER: _ClassVar[int]
    PORT_FIELD_NUMBER: _ClassVar[int]
    PATH_FIELD_NUMBER: _ClassVar[int]
    HTTPS_FIELD_NUMBER: _ClassVar[int]
    HEADERS_FIELD_NUMBER: _ClassVar[int]
    host: str
    port: int
    path: str
    https: bool
    headers: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, host: _Optional[str] = ..., port: _Optional[int] = ..., path: _Optional[str] = ..., https: _Optional[bool] = ..., headers: _Optional[_Iterable[str]] = ...) -> None: ...

class TcpAction(_message.Message):
    __slots__ = ("host", "port")
    HOST_FIELD_NUMBER: _ClassVar[int]
    PORT_FIELD_NUMBER: _ClassVar[int]
    host: str
    port: int
    def __init__(self, host: _Optional[str] = ..., port: _Optional[int] = ...) -> None: ...

class GrpcAction(_message.Message):
    __slots__ = ("port", "service")
    PORT_FIELD_NUMBER: _ClassVar[int]
    SERVICE_FIELD_NUMBER: _ClassVar[int]
    port: int
    service: str
    def __init__(self, port: _Optional[int] = ..., service: _Optional[str] = ...) -> None: ...

class EnvVar(_message.Message):
    __slots__ = ("name", "value")
    NAME_FIELD_NUMBER: _ClassVar[int]
    VALUE_FIELD_NUMBER: _ClassVar[int]
    name: str
    value: str
    def __init__(self, name: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...
